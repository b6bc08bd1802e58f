"""Finds or starts the Prefect server. Prefect reads its settings at import, so this module never imports it."""

import logging
import os
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
from filelock import FileLock
from pydantic import ValidationError

from servetune.errors import ServetuneError
from servetune.hosts import Command, LocalHost, Process
from servetune.privacy import NO_TELEMETRY
from servetune.records import Record
from servetune.text import tail
from servetune.workspace import Workspace

log = logging.getLogger(__name__)
START_TIMEOUT_S = 180


class Access(Record):
    url: str
    login: str


@contextmanager
def prefect_server(workspace: Workspace, *, port: int | None = None) -> Iterator[str]:
    """Points this process at a server and yields its API's URL: PREFECT_API_URL, or else the workspace's own.

    With a port, the workspace's own has a UI, and other commands find it. Without one, it is embedded.
    """
    os.environ.setdefault("PREFECT_FLOWS_HEARTBEAT_FREQUENCY", "30")
    if url := os.environ.get("PREFECT_API_URL"):
        yield url
        return
    home = workspace.make("prefect")
    with closing(LocalHost()) as host:
        host.grace_s = 5
        with FileLock(home / "start.lock"):  # two first starts would both migrate its database
            if (access := _served(home)) is None:
                login = os.environ.get("PREFECT_SERVER_API_AUTH_STRING") or _generated_login(home)
                access = Access(url=_start(host, home, login, port), login=login)
                if port is not None:
                    _write_private(home / "served.json", access.model_dump_json())
        os.environ.update(PREFECT_HOME=str(home), PREFECT_API_URL=access.url, PREFECT_API_AUTH_STRING=access.login)
        os.environ["no_proxy"] = ",".join(
            filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"])
        )
        yield access.url


def _served(home: Path) -> Access | None:
    """The server that `servetune serve` keeps for this workspace, if it still runs. Another's refuses our login."""
    try:
        access = Access.model_validate_json((home / "served.json").read_bytes())
    except (OSError, ValidationError):
        return None
    user, _, password = access.login.partition(":")
    return access if _answers(f"{access.url}/admin/version", (user, password)) else None


def _start(host: LocalHost, home: Path, login: str, port: int | None) -> str:
    log.info("Starting Prefect")
    settings = {
        "PREFECT_HOME": str(home),
        "PREFECT_SERVER_API_AUTH_STRING": login,
        "PREFECT_SERVER_UI_ENABLED": str(port is not None),
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
    }
    port = port or host.free_port()
    url = f"http://127.0.0.1:{port}/api"
    inherited = {name: value for name, value in os.environ.items() if name.startswith("PREFECT_SERVER_")}
    # Nice, since it may share its cores with the server under test.
    argv = ["nice", sys.executable, "-m", "prefect", "server", "start", "--host", "127.0.0.1", "--port", str(port)]
    env = inherited | settings | NO_TELEMETRY | {"PREFECT_API_URL": url}
    process = host.start(Command(argv, env), home / "server.log")
    _await_health(process, port, home / "server.log")
    return url


def _await_health(process: Process, port: int, server_log: Path) -> None:
    deadline = time.monotonic() + START_TIMEOUT_S
    while process.exit_code() is None and time.monotonic() < deadline:
        if _answers(f"http://127.0.0.1:{port}/api/health") and process.listens_on(port) is not False:
            return
        time.sleep(0.2)
    raise ServetuneError(f"the Prefect server did not start on port {port}:\n{tail(server_log, 4)}")


def _answers(url: str, auth: tuple[str, str] | None = None) -> bool:
    try:
        return httpx.get(url, auth=auth, trust_env=False, verify=False, timeout=5).is_success
    except httpx.TransportError:
        return False


def _generated_login(home: Path) -> str:
    file = home / "login"
    if not (file.exists() and file.read_text()):
        _write_private(file, f"admin:{secrets.token_urlsafe(18)}")
    return file.read_text().strip()


def _write_private(file: Path, text: str) -> None:
    file.touch(mode=0o600)
    file.write_text(text)
