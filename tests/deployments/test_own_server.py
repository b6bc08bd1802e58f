"""A Prefect server that servetune did not start."""

import re
import subprocess
import sys
from contextlib import closing

import pytest

from servetune.common.telemetry import NO_TELEMETRY
from servetune.engines.readback import request
from servetune.hosts import Command, LocalHost
from support import REPOSITORY
from support.project import wait_for


@pytest.mark.slow
def test_the_manuals_copy_puts_the_reports_page_on_it(tmp_path):
    line = re.search(r"^cp .*", (REPOSITORY / "docs/prefect.md").read_text(), re.M)[0]
    env = {"PREFECT_HOME": str(tmp_path), "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(tmp_path / "ui")} | NO_TELEMETRY
    with closing(LocalHost()) as host:
        port = host.free_port()
        url = f"http://127.0.0.1:{port}"
        argv = [sys.executable, "-m", "prefect", "server", "start", "--host", "127.0.0.1", f"--port={port}"]
        host.start(Command(argv, env | {"PREFECT_API_URL": f"{url}/api"}), tmp_path / "server.log")
        wait_for(lambda: request(f"{url}/api/health", None), every=0.2)

        subprocess.run(["/bin/sh", "-c", line], cwd=REPOSITORY, env=env, check=True)

        served = request(f"{url}/v2/servetune.html", None).text
        assert served == (REPOSITORY / "deployments/servetune.html").read_text()
