import pytest
import sqlalchemy


@pytest.mark.services
def test_each_postgres_database_starts_empty(postgres):
    for _ in range(2):
        engine = sqlalchemy.create_engine(postgres(), poolclass=sqlalchemy.NullPool)
        with engine.begin() as connection:
            assert sqlalchemy.inspect(connection).get_table_names() == []
            connection.execute(sqlalchemy.text("create table launches (id int)"))
