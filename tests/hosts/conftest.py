import pytest

from servetune.hosts import open_host
from servetune.spec.hosts import HostSpec


@pytest.fixture(autouse=True)
def _own_lanes(tmp_path, monkeypatch):
    monkeypatch.setenv("SERVETUNE_LANE_DIR", str(tmp_path / "lanes"))


@pytest.fixture
def workspace(tmp_path):
    (folder := tmp_path / "wörk space").mkdir()
    return folder


@pytest.fixture(params=["local"])
def keys(request):
    """The spec's keys for each kind of host."""
    return {}


@pytest.fixture
def opener(workspace):
    opened = []

    def open_one(keys, shared=()):
        host = open_host(HostSpec(**keys), workspace=workspace, env={"SERVETUNE_RUN_ID": "run-1"}, shared=shared)
        host.grace_s = 1
        opened.append(host)
        return host

    yield open_one
    for host in opened:
        host.close()


@pytest.fixture
def host(opener, keys):
    return opener(keys)
