"""Starts a layout on fresh ports, makes sure that it is ours, and stops it whatever happens."""

import errno
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import httpx
from pydantic import BaseModel, ValidationError

from servetune.common.clock import Clock
from servetune.common.errors import HostError, LaunchError, StartError
from servetune.common.text import MEGABYTE
from servetune.engines import all_flags
from servetune.engines.readback import json_object
from servetune.hosts import Host, Process
from servetune.ledger.records.launches import Answer
from servetune.serving.commands import CommandBuilder
from servetune.serving.keys import ServerKey
from servetune.serving.processes import Layout, LayoutProcess

LOG_END_BYTES = 8 * MEGABYTE
_PREFIX = re.compile(
    r"(?:api|path|url|route)[-_]prefix[= ]+[\"']?([\w./~%-]+)|(?:root|base)[-_]path[= ]+[\"']?(/[\w./~%-]+)", re.I
)


@dataclass(frozen=True)
class StartedProcesses:
    """The processes of one launch, by name. In its folder, server.log is the log that matters most."""

    folder: Path
    processes: dict[str, Process] = field(default_factory=dict)

    def ending(self, verb: str) -> str | None:
        """How one of them ended. A first process that exits 0 may have left the server running behind it."""
        for name, process in self.processes.items():
            if process.exit_code() or not process.alive():
                code = process.exit_code()
                how = f"by signal {-code}" if code and code < 0 else f"with exit code {code}"
                return f"{self.single_out(name)} {verb}, {how}"
        return None

    def single_out(self, name: str) -> str:
        """Makes server.log lead to this process's log, and returns what a message calls the process."""
        if name != "server":
            (self.folder / "server.log").unlink(missing_ok=True)
            (self.folder / "server.log").symlink_to(f"{name}.log")
        return f"the {name}" if name in ("server", "router") else name


@dataclass(frozen=True)
class RunningServer:
    """A layout whose processes are all healthy, as it is reached through one of them."""

    host: Host
    clock: Clock
    started: StartedProcesses
    front: LayoutProcess
    """The process that takes the requests."""
    log: Path
    url: str
    api_key: str | None
    http: httpx.Client
    behind: tuple["RunningServer", ...] = ()
    """A router's workers."""

    @property
    def workers(self) -> tuple["RunningServer", ...]:
        """Those that run the engine. A router says nothing of their model, settings or metrics."""
        return self.behind or (self,)

    def check(self) -> None:
        """Raises if the launch must be aborted."""
        self.clock.check()
        if ending := self.started.ending("died"):
            raise LaunchError(ending)

    def check_after_errors(self) -> None:
        """A dying server drops its connections a moment before its exit is seen."""
        for _ in range(40):
            self.check()
            if not (silent := [each for each in (*self.behind, self) if _get(each.http, "/health") is None]):
                return
            time.sleep(0.05)
        raise LaunchError(f"{self.started.single_out(silent[0].front.name)} stopped answering")

    def log_size(self) -> int:
        return self._own_log().stat().st_size

    def log_text(self, start: int = 0) -> str:
        """What it has logged from this offset on. Of a long log, only the two ends."""
        with self._own_log().open("rb") as file:
            file.seek(start)
            first = file.read(LOG_END_BYTES)
            file.seek(max(file.tell(), os.fstat(file.fileno()).st_size - LOG_END_BYTES))
            return (first + file.read(LOG_END_BYTES)).decode(errors="replace")

    def _own_log(self) -> Path:
        return _detached(self.host, self.front.detached_log) or self.log

    def command_lines(self) -> list[list[str]]:
        """Of the workers' processes. A server that was running already has none."""
        processes = filter(None, (self.started.processes.get(each.front.name) for each in self.workers))
        return [line for process in processes for line in process.command_lines()]


@contextmanager
def serving(
    layout: Layout, commands: CommandBuilder, host: Host, clock: Clock, folder: Path, api_key: str | None
) -> Iterator[RunningServer]:
    """The workers start together, and a router once they are all healthy. `folder` gets their logs."""
    # Plain HTTP on loopback: no proxy, and no certificates to load. llama.cpp drops reused connections.
    headers = {"Connection": "close"}
    started, processes = StartedProcesses(folder), list[Process]()
    key = ServerKey(commands.engine.name, host, processes, commands.secrets, api_key)

    def start(part: LayoutProcess) -> None:
        log = folder / f"{part.name}.log"
        stack.callback(_append_detached, part.peer or host, part.detached_log, log)
        started.processes[part.name] = process = (part.peer or host).start(commands.unsealed(part.command), log)
        stack.callback(process.stop)
        if not part.peer:
            processes.append(process)

    def healthy(part: LayoutProcess) -> RunningServer:
        url = stack.enter_context(host.reach(part.port))
        http = stack.enter_context(httpx.Client(base_url=url, headers=headers, trust_env=False, verify=False))
        http.auth = key
        url += _await_health(host, clock, started, http, part, commands)
        http.base_url = httpx.URL(url)
        return RunningServer(host, clock, started, part, folder / f"{part.name}.log", url, key.find(), http)

    with ExitStack() as stack:
        stack.callback(commands.secrets.scrub_folder, folder)  # some engines print their keys
        for part in filter(lambda part: part.role, layout):
            start(part)
        workers = [part for part in layout if part.role and not part.peer]
        started.single_out(workers[0].name)
        running = tuple(map(healthy, workers))
        if layout[-1].role:
            yield running[0]
        else:
            start(layout[-1])
            yield replace(healthy(layout[-1]), behind=running)
        if len(layout) > 1 and (ending := started.ending("died")):  # The others may have served on without it.
            raise LaunchError(ending)


class _Model(BaseModel):
    """One entry of /v1/models."""

    id: str


class _Models(BaseModel):
    """The answer of /v1/models."""

    data: list[_Model]


def listed_models(server: RunningServer) -> list[str] | None:
    """None if the server has no such list. A router's is empty until a worker is ready."""
    try:
        return [each.id for each in _Models.model_validate_json(_get(server.http, "/v1/models") or b"").data]
    except ValidationError:
        return None


def served_model(server: RunningServer, commands: CommandBuilder, names: Sequence[str], model: str) -> str:
    """The name to send requests to. Raises LaunchError if the server has another model than the spec's."""
    if not (names and model):
        return names[0] if names else model or "default"
    argv = [word for line in server.command_lines() for word in line]
    argv = all_flags(commands.engine, argv, server.front.command.env, server.host, server.front.command.cwd)
    answers = {name: commands.engine.serves(name, model, argv) for name in names}
    for wanted in (Answer.YES, Answer.UNKNOWN):
        if matches := [name for name in names if answers[name] is wanted]:
            return matches[0]
    raise LaunchError(f"the server serves {', '.join(map(repr, names))}, and the spec names the model {model!r}")


def _await_health(
    host: Host,
    clock: Clock,
    launch: StartedProcesses,
    http: httpx.Client,
    part: LayoutProcess,
    commands: CommandBuilder,
) -> str:
    """Returns the path prefix that the server answers under."""
    server, process = commands.spec.server, launch.processes[part.name]
    started, given = time.monotonic(), [f"{name}={value}" for name, value in part.command.env.items()]
    while (waited := time.monotonic() - started) < server.start_timeout_s:
        clock.check()
        if ending := launch.ending("exited before it was healthy" if part.role == "server" else "exited at the start"):
            raise StartError(ending)
        try:
            at_root = http.get("/health", timeout=10).is_success
            text = " ".join([*given, *(word for line in process.command_lines() for word in line)])
            named = [server.path_prefix] if server.path_prefix else map("".join, _PREFIX.findall(text))
            prefixes = (f"/{each.strip('/')}" for each in named if each.strip("/"))
            if (prefix := next((p for p in prefixes if _get(http, f"{p}/health") is not None), "")) or at_root:
                if not commands.in_container and process.listens_on(part.port) is False:
                    http.get("/health", timeout=10)  # If it has only just died, this fails and the loop tells how.
                    raise StartError(f"port {part.port} is held by a process that this launch did not start")
                if part.role or _has_its_workers(http, len(launch.processes) - 1):
                    return prefix
        except httpx.TransportError as error:
            # A tunnel accepts every connection, whether or not the server listens yet.
            if host.remote and os.strerror(errno.ECONNREFUSED) in str(error):
                raise HostError(f"{host.name} was lost: the tunnel's connection broke") from error
        time.sleep(min(0.25, 0.01 + waited / 20))
    who = launch.single_out(part.name)
    raise StartError(f"{who} was not healthy after {server.start_timeout_s:g} s (server.start_timeout_s)")


def _has_its_workers(router: httpx.Client, workers: int) -> bool:
    """sglang-router is healthy while it still adds its workers. A router that does not count them is believed."""
    total = json_object((_get(router, "/workers") or b"").decode(errors="replace")).get("total")
    return not isinstance(total, int) or total >= workers


def _get(http: httpx.Client, path: str) -> bytes | None:
    try:
        response = http.get(path, timeout=10)
    except httpx.TransportError:
        return None
    return response.content if response.is_success else None


def _detached(host: Host, log: Path | None) -> Path | None:
    """The log of a server that its script detached, if it has written one."""
    if log:
        host.pull(log.parent)
    return log if log and log.exists() and log.stat().st_size else None


def _append_detached(host: Host, detached_log: Path | None, log: Path) -> None:
    """So that a process has one log."""
    with suppress(HostError):
        if found := _detached(host, detached_log):
            with found.open("rb") as source, log.open("ab") as target:
                shutil.copyfileobj(source, target)
    if detached_log:
        detached_log.unlink(missing_ok=True)
