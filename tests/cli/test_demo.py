"""The README's `make demo`, in a clone of the last commit."""

import subprocess

import pytest

from servetune.ledger.workspace import Workspace
from servetune.report import summarise_session
from support import REPOSITORY
from support.repositories import git
from support.serving import environment


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_demo_proves_a_gain_in_a_fresh_clone(tmp_path):
    git(tmp_path, "clone", "--quiet", str(REPOSITORY), ".")

    done = subprocess.run(["make", "demo"], cwd=tmp_path, env=environment(), capture_output=True, text=True)

    print(done.stdout)
    assert done.returncode == 0, done.stderr[-4000:]
    workspace = Workspace(tmp_path / ".servetune")
    report = summarise_session(workspace, workspace.find(None)).report
    assert report.kept
    assert report.gain_interval_pct[0] > 0
