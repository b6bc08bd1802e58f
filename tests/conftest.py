import os
import tempfile
from types import SimpleNamespace

import pytest

from servetune.common.telemetry import turn_telemetry_off
from support import REPOSITORY

turn_telemetry_off()
_home = tempfile.TemporaryDirectory(prefix="servetune-tests-")
for _name in [name for name in os.environ if name.startswith(("PREFECT_API_", "SERVETUNE_WORK", "SERVETUNE_LEDGER"))]:
    del os.environ[_name]
os.environ.update(PREFECT_HOME=_home.name, PREFECT_LOGGING_TO_API_WHEN_MISSING_FLOW="ignore")


@pytest.fixture(scope="session")
def llama():
    """A real llama.cpp server and model, from the demo's cache."""
    from servetune.cli.demo import provision

    return SimpleNamespace(server=provision.llama_programs() / "llama-server", model=provision.weights())


@pytest.fixture(scope="session")
def vllm_python():
    """An interpreter that has vLLM and torch."""
    python = os.environ.get("SERVETUNE_TEST_VLLM_PYTHON", str(REPOSITORY / "examples/vllm-cpu/.venv/bin/python"))
    if not os.access(python, os.X_OK):
        pytest.skip("run examples/vllm-cpu/install.sh examples/vllm-cpu/.venv, or set SERVETUNE_TEST_VLLM_PYTHON")
    return python


@pytest.fixture(autouse=True)
def own_lanes(tmp_path_factory, monkeypatch):
    """Each test has the host to itself."""
    monkeypatch.setenv("SERVETUNE_LANE_DIR", str(tmp_path_factory.mktemp("lanes")))


@pytest.fixture(scope="session")
def _prefect_env(tmp_path_factory):
    from servetune.deployments.server import prefect_server
    from servetune.ledger.workspace import Workspace

    before = dict(os.environ)
    with prefect_server(Workspace(tmp_path_factory.mktemp("prefect"))):
        env = {name: os.environ.pop(name) for name in ("PREFECT_API_URL", "PREFECT_API_AUTH_STRING")}
        os.environ.update(before)
        yield env
        from servetune.flows.lifecycle import flush

        flush()


@pytest.fixture
def prefect_api(_prefect_env, monkeypatch):
    """A real Prefect server, shared by the tests, for this process and its children."""
    from prefect import settings

    for name, value in _prefect_env.items():
        monkeypatch.setenv(name, value)
    with settings.temporary_settings({getattr(settings, name): value for name, value in _prefect_env.items()}):
        yield


@pytest.fixture
def project(tmp_path, prefect_api):
    from support.project import Project

    with Project(tmp_path) as project:
        yield project


@pytest.fixture(autouse=True)
def brief_pauses(monkeypatch):
    """A session in this process does not wait long to try a failed start again."""
    monkeypatch.setattr("servetune.session.starts.FIRST_PAUSE_S", 0.2)
