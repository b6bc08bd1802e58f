"""A whole session on a real Slurm: it waits in the queue, is pre-empted in the middle of a pair, and is resumed."""

import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from servetune.common.errors import ServetuneError
from servetune.ledger.records.session import Progress
from support.project import verdicts, wait_for
from support.slurm import slurm  # noqa: F401

pytestmark = [pytest.mark.services, pytest.mark.timeout(900)]
QUEUE_S = 8


def preempt_in_the_second_half_of_a_pair(project, cluster):
    def has_begun():
        with suppress(ServetuneError):  # There is no ledger at first.
            return sum(launch.pair is not None for launch in project.launches()) > 1

    wait_for(has_begun, 400, every=0.5)
    cluster.ask("srun", "--partition=urgent", "--nodes=2", "--exclusive", "true")


def test_a_preempted_session_resumes_and_blames_nobody(project, slurm):  # noqa: F811
    keys = slurm.keys | {"slurm": {"partition": "gpu", "gpus": 2, "nodes": 2, "options": f"--begin=now+{QUEUE_S}"}}
    project.write("--token-ms 15", {"fast": "--speed 4"}, hosts=[keys])
    began = time.monotonic()
    with ThreadPoolExecutor() as pool:
        preempting = pool.submit(preempt_in_the_second_half_of_a_pair, project, slurm)
        cut = project.run()
        preempting.result()

    assert cut.status == "failed"
    assert "Slurm job" in cut.reason
    assert project.ledger().get(Progress).spent_s < time.monotonic() - began - QUEUE_S
    (lost,) = (launch for launch in project.launches() if not launch.finished)
    assert (lost.cause, lost.score, lost.failed_to_start) == ("host", None, False)

    report = project.run(cut.session)

    assert (report.status, verdicts(report)) == ("complete", {"fast": "kept"}), report.reason
    runs = defaultdict(set)
    for launch in project.launches():
        if launch.pair is not None:
            runs[launch.comparison, launch.pair].add(launch.flow_run)
    assert {len(each) for each in runs.values()} == {1}
    assert len(set.union(*runs.values())) == 2
    assert project.survivors() == []
    wait_for(lambda: not slurm.ask("squeue", "--noheader"), 30)
