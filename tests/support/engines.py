"""Runs a server on the local host, the way a launch does."""

import time
from contextlib import closing, contextmanager
from types import SimpleNamespace

from servetune.engines.readback import request
from servetune.hosts import Command, LocalHost


@contextmanager
def serving(argv, folder, env=None, timeout_s=60):
    """`{port}` in the arguments is filled in, and PORT is set."""
    log = folder / "server.log"
    with closing(LocalHost()) as host:
        port = host.free_port()
        argv = [str(word).replace("{port}", str(port)) for word in argv]
        process = host.start(Command(argv, {"PORT": str(port), **(env or {})}), log)
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + timeout_s
        while request(f"{url}/health", None) is None:
            assert process.alive(), log.read_text()
            assert time.monotonic() < deadline, "the server did not start"
            time.sleep(0.02)
        yield SimpleNamespace(host=host, port=port, url=url, log=log, argv=argv, lines=process.command_lines())
