"""The ledger's tables, and the upgrade of an older ledger to them."""

from pathlib import Path

import sqlalchemy as sa

from servetune.errors import BadInput

FORMAT = 1
"""The workspace format that this release writes. It is the name of the newest Alembic revision."""

metadata = sa.MetaData()

sessions = sa.Table(
    "servetune_sessions",
    metadata,
    sa.Column("id", sa.String, primary_key=True),
    sa.Column("started_at", sa.Float, nullable=False),
)

entries = sa.Table(
    "servetune_entries",
    metadata,
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("session", sa.String, sa.ForeignKey("servetune_sessions.id"), nullable=False),
    sa.Column("topic", sa.String, nullable=False),
    sa.Column("key", sa.String, nullable=False),
    sa.Column("at", sa.Float, nullable=False),
    sa.Column("body", sa.Text, nullable=False),
    sa.Index("servetune_entries_by_key", "topic", "session", "key"),
)

VERSION_TABLE = "servetune_format"  # not Alembic's default, so that Prefect can share the database
_UPGRADE_LOCK = 0x53_54_55_4E


def upgrade(connection: sa.Connection) -> None:
    if connection.dialect.name == "postgresql":
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_UPGRADE_LOCK)))
    found = None
    if sa.inspect(connection).has_table(VERSION_TABLE):
        found = connection.scalar(sa.select(sa.column("version_num")).select_from(sa.table(VERSION_TABLE)))
    if int(found or 0) > FORMAT:
        raise BadInput(f"this workspace has format {found}, and this servetune reads up to {FORMAT}; upgrade servetune")
    if int(found or 0) < FORMAT:
        from alembic import command, config  # slow to import, and seldom needed

        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
        command.upgrade(settings, str(FORMAT))
