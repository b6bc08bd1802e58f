"""Kills part of a launch on two real Slurm nodes at random moments. Run as a program, this file is its owner."""

import json
import os
import random
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from servetune.common.clock import Clock
from servetune.common.errors import HostError, LaunchError
from servetune.common.secrets import Secrets
from servetune.hosts import open_host
from servetune.serving.commands import CommandBuilder, baseline_config
from servetune.serving.layouts import measured_layout
from servetune.serving.nodes import Node
from servetune.serving.running import serving
from servetune.spec.hosts import HostSpec
from servetune.spec.model import Spec
from support.fake import FAKE_COMMAND
from support.processes import left
from support.project import wait_for
from support.slurm import slurm  # noqa: F401


def own_a_launch(folder, keys):
    """Holds it until it fails, and prints why."""
    server = {"engine": "sglang", "command": [*FAKE_COMMAND, "--port", "{port}", "--start-s", "0.5"], "model": "fake"}
    spec = Spec.model_validate({"server": server, "layout": {"nodes": 2}})
    commands = CommandBuilder(spec, folder, Secrets())
    with closing(open_host(HostSpec(**keys), workspace=folder, env={"KILL_TEST": str(folder)})) as cluster:
        head, other = cluster.nodes()
        try:
            layout = measured_layout(commands, baseline_config(spec), None, head, folder, [Node(other, {})])
            with serving(layout, commands, head, Clock(None, 0), folder, None) as running:
                wait_for(running.check_after_errors, 60, every=0.05)
        except (HostError, LaunchError) as error:
            print("host:" if isinstance(error, HostError) else "launch:", error)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_thirty_kills_each_end_the_launch_and_leave_no_process_and_no_job(tmp_path, slurm):  # noqa: F811
    chance, env = random.Random(17), os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    argv, ended = [sys.executable, "-P", __file__, tmp_path, json.dumps(slurm.keys)], Counter()
    for victim in chance.sample(["worker", "connection", "owner"] * 10, 30):
        with subprocess.Popen(argv, env=env, text=True, stdout=subprocess.PIPE) as owner:
            try:
                wait_for(lambda: left(tmp_path, "fake_server.py"), every=0.1)
                time.sleep(chance.uniform(0, 1.5))
                beneath = psutil.Process(owner.pid).children(recursive=True)
                targets = {
                    "worker": left(tmp_path, "fake_server.py"),
                    "connection": [each for each in beneath if each.name() == "srun" != each.parent().name()],
                    "owner": [owner],
                }
                with suppress(psutil.NoSuchProcess):
                    chance.choice(targets[victim]).kill()
                said = owner.communicate(timeout=90)[0]
            finally:
                owner.kill()
        ended[victim, said[:40]] += 1
        assert said.startswith({"worker": "launch: node-", "connection": "host:", "owner": ""}[victim]), said
        wait_for(lambda: not left(tmp_path) and not slurm.ask("squeue", "--noheader"), every=0.2)
    print(ended)


if __name__ == "__main__":
    own_a_launch(Path(sys.argv[1]), json.loads(sys.argv[2]))
