import pytest

from support.project import Project


@pytest.fixture
def project(tmp_path):
    """These tests bring their own Prefect servers."""
    with Project(tmp_path) as project:
        yield project
