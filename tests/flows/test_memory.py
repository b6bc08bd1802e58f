"""What one session takes from those before it, and the sweep."""

import json

import pytest

from servetune.flows import report as report_phase
from support.deployment import assert_a_retry_changes_nothing
from support.project import row, verdicts

pytestmark = pytest.mark.services

SLOW = {"slow": "--boost 0.4"}


@pytest.fixture
def events(monkeypatch):
    sent = []
    monkeypatch.setattr(report_phase, "emit_event", lambda name, *_, **__: sent.append(name))
    return sent


def test_a_settled_variant_is_skipped_until_it_is_asked_for_or_the_model_changes(project, events, monkeypatch):
    first = project.write(variants=SLOW).run()
    assert verdicts(first) == {"slow": "not_better"}

    monkeypatch.setenv("FAKE_SPEED", "0.4")
    slower = project.write(variants={"renamed": "--boost=0.40"}).run()
    monkeypatch.delenv("FAKE_SPEED")

    reason = row(slower, "renamed").reason
    assert verdicts(slower) == {"renamed": "skipped"}
    assert all(part in reason for part in (f"{row(first, 'slow').gain_pct:+.1f}%", first.session, "bar is 10%"))
    assert (slower.since_last.since, events) == (first.session, ["servetune.session.regressed"])

    again = project.write(variants=SLOW, explore={"retry": ["slow"]}).run()
    assert (verdicts(again), again.since_last.shift.regressed) == ({"slow": "not_better"}, False)

    other = project.write("--model other", SLOW, server={"model": "other"}, budget={"launches": 2}).run()
    assert (other.launches, other.since_last) == (2, None)
    assert len(events) == 1


def test_a_retry_does_not_meet_what_another_session_has_settled_since(project):
    project.workspace.ledger.begin("waiting")
    report = project.write(variants=SLOW).run()
    project.write(variants=SLOW, explore={"retry": ["*"]}).run("waiting")

    assert verdicts(report) == {"slow": "not_better"}
    assert_a_retry_changes_nothing(project, report)


def test_the_sweep_compares_both_stacks_and_the_kept_one_is_tried_first_next_time(project):
    limits = {"latency_p90_ms": 300}
    tables = {"sweep": {"concurrency": [4, 1]}, "limits": limits}
    report = project.write("--token-ms 10", {"fast": "--speed 3"}, **tables).run()

    before, after = report.sweep.baseline, report.sweep.final
    assert (report.kept, before.highest_load, after.highest_load) == (["fast"], None, 4)
    assert [rung.concurrency for rung in after.rungs] == [1, 4]
    assert before.rungs[0].throughput < after.rungs[0].throughput < after.rungs[1].throughput
    assert_a_retry_changes_nothing(project, report)

    later = project.write("--token-ms 10", SLOW, limits=limits, budget={"launches": 6}).run()

    assert [launch.label for launch in project.launches()][:2] == ["baseline", "fast"]
    assert (later.kept, row(later, "fast").origin) == (["fast"], f"session {report.session}")


@pytest.mark.slow
def test_more_minutes_lift_the_limit_on_launches_and_prove_the_lead(project):
    project.write(variants={"fast": "--speed 2", "slow": "--speed 0.5"}, budget={"launches": 3})
    assert project.run().kept == []

    resumed = json.loads(project.cli("resume", "--minutes", 10, "--json").stdout)

    assert (resumed["kept"], resumed["status"]) == (["fast"], "complete")


def test_a_finished_session_takes_more_launches_and_the_dry_run_knows_what_it_settled(project):
    project.write(variants={"fast": "--speed 2", "slow": "--speed 0.5"}, budget={"launches": 3})
    assert verdicts(project.run())["fast"] == "unconfirmed"

    resumed = json.loads(project.cli("resume", "--launches", 4, "--json").stdout)
    plan = json.loads(project.cli("run", project.spec, "--dry-run", "--json").stdout)

    assert (resumed["kept"], resumed["status"]) == (["fast"], "complete") and resumed["launches"] <= 7
    assert (plan["forecast"]["starts"], plan["candidates"][0]["plan"]) == (3, "try")
    assert plan["forecast"]["launch_minutes"] < 1


@pytest.mark.slow
def test_against_a_deadline_long_rounds_are_screened_short(project):
    workload = {"requests": 32, "output_tokens": 50}
    variants = {"fast": "--speed 2", "slow": "--speed 0.6", "slower": "--speed 0.5"}
    report = project.write(variants=variants, workload=workload, budget={"minutes": 2}).run()

    short = [launch for launch in project.launches() if launch.short]
    assert report.kept == ["fast"]
    assert short and all(launch.metrics.scored == 8 for launch in short)
