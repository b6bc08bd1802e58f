import os
from types import SimpleNamespace

import pytest

os.environ["DO_NOT_TRACK"] = "1"


@pytest.fixture(scope="session")
def llama():
    """A real llama.cpp server and model, from the demo's cache."""
    from servetune.demo import provision

    return SimpleNamespace(server=provision.llama_programs() / "llama-server", model=provision.weights())


@pytest.fixture(autouse=True)
def own_lanes(tmp_path_factory, monkeypatch):
    """Each test has the host to itself."""
    monkeypatch.setenv("SERVETUNE_LANE_DIR", str(tmp_path_factory.mktemp("lanes")))
