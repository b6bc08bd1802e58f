"""Kills a worker, the router or their owner at random moments. Run as a program, this file is the owner."""

import os
import random
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from servetune.common.clock import Clock
from servetune.common.errors import LaunchError
from servetune.common.secrets import Secrets
from servetune.hosts import LocalHost
from servetune.serving.commands import CommandBuilder, baseline_config
from servetune.serving.layouts import measured_layout
from servetune.serving.running import serving
from servetune.spec.model import Spec
from support.fake import FAKE_COMMAND, FAKE_ROUTER
from support.processes import left
from support.project import wait_for


def own_launches(folder):
    """Makes a launch for each line of input, holds it until it fails, and prints why."""
    server = {"engine": "custom", "command": [*FAKE_COMMAND, "--port", "{port}", "--start-s", "0.3"]}
    spec = Spec.model_validate({"server": server, "layout": {"replicas": 2, "router": FAKE_ROUTER}})
    commands = CommandBuilder(spec, folder, Secrets())
    with closing(LocalHost({"KILL_TEST": str(folder)})) as host:
        for _ in sys.stdin:
            layout = measured_layout(commands, baseline_config(spec), None, host, folder)
            try:
                with serving(layout, commands, host, Clock(None, 0), folder, None) as running:
                    wait_for(running.check, every=0.05)
            except LaunchError as error:
                print(error, flush=True)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_thirty_kills_are_each_named_and_leave_no_process(tmp_path):
    chance, env = random.Random(17), os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    victims = {"fake_server.py": "replica-", "fake_router.py": "the router"}
    for _ in range(3):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, __file__, tmp_path], env=env, text=True, **pipes) as owner:
            try:
                for number, program in enumerate(chance.choices(list(victims), k=10), 1):
                    print(file=owner.stdin, flush=True)
                    target = chance.choice(wait_for(lambda: left(tmp_path, program), every=0.1))  # noqa: B023
                    time.sleep(chance.uniform(0, 1))
                    if number < 10:
                        with suppress(psutil.NoSuchProcess):
                            target.kill()
                        assert owner.stdout.readline().startswith(victims[program])
                        assert not left(tmp_path)
            finally:
                owner.kill()
        assert wait_for(lambda: not left(tmp_path), every=0.1)


if __name__ == "__main__":
    own_launches(Path(sys.argv[1]))
