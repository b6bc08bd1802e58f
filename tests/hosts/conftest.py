import uuid

import pytest

from servetune.hosts import HOST_KINDS, open_host
from servetune.spec.hosts import HostSpec
from support.processes import marked
from support.services import docker_over_ssh, dockerd, postgres, sshd  # noqa: F401
from support.slurm import slurm, slurm_over_ssh  # noqa: F401

FIXTURES = {"ssh": ["sshd"], "slurm": ["slurm", "slurm_over_ssh"], "image": ["dockerd", "docker_over_ssh"]}
"""The fixtures that put each kind of host through the contract suite. A kind that has none fails every test here."""
MARKS = {"slurm_over_ssh": pytest.mark.slow}
SERVICES = [
    pytest.param(name, marks=MARKS.get(name, pytest.mark.services)) for key in HOST_KINDS for name in FIXTURES[key]
]


@pytest.fixture(autouse=True)
def _none_of_the_users_keys(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)


@pytest.fixture
def workspace(tmp_path):
    (folder := tmp_path / "wörk space").mkdir()
    return folder


@pytest.fixture(params=["local", *SERVICES])
def keys(request):
    """The spec's keys for each kind of host."""
    return {} if request.param == "local" else request.getfixturevalue(request.param).keys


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


@pytest.fixture
def mark():
    """A word by which a test finds its own processes."""
    word = uuid.uuid4().hex
    yield word
    for process in marked(word):
        process.kill()


@pytest.fixture
def log(workspace):
    return workspace / "logs" / "server.log"
