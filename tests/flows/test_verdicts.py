"""Whole sessions against the fake server: what is kept, and what is not."""

import sys

import pytest

from servetune.hosts import LocalHost
from servetune.ledger.records.evidence import Evidence
from servetune.ledger.records.launches import Requests
from support.deployment import server_with
from support.fake import fake_server
from support.project import row, verdicts

pytestmark = pytest.mark.services


def test_a_faster_server_that_fails_a_gate_is_refused(project):
    faults = {
        "garbage": ("--garbage", "quality gate"),
        "garbage without logprobs": ("--garbage --no-logprobs", "no near tie"),
        "broken streams": ("--break-stream error", "4 of 4 requests failed"),
        "every second": ("--fail-every 2", "2 of 4 requests failed"),
        "short": ("--short 0.5", "not comparable"),
    }
    report = project.write(variants={name: f"--speed 2 {flags}" for name, (flags, _) in faults.items()}).run()

    assert (report.kept, report.gain_pct) == ([], 0)
    for name, (_, why) in faults.items():
        assert row(report, name).verdict == "refused"
        assert why in row(report, name).reason
    assert any("garbage looked faster and was refused" in caveat for caveat in report.caveats)


def test_a_crash_is_unmeasured_and_the_session_goes_on(project):
    variants = {"oom": "--oom-at 11", "exits": "--exit 1", "fast": "--speed 2"}
    report = project.write(variants=variants, server={"start_timeout_s": 600}).run()

    assert verdicts(report) == {"oom": "unmeasured", "exits": "unmeasured", "fast": "kept"}
    assert "out of memory" in row(report, "oom").reason.lower()
    assert row(report, "oom").gain_pct is None
    crashed = [launch for launch in project.launches() if not launch.finished]
    assert sorted(launch.label for launch in crashed) == ["exits", "exits", "oom"]
    assert all(launch.metrics is None and launch.seconds < 30 for launch in crashed)


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        pytest.param("--degenerate", "degenerate", id="degenerate"),
        pytest.param("--exit 1", "told to exit at once", id="exits"),
        pytest.param("--model other/llama", "serves 'other/llama'", id="another model"),
        pytest.param("--fail-every 2", "requests failed", id="failing"),
    ],
)
def test_an_unfit_baseline_stops_the_session_and_says_why(project, flags, why):
    report = project.write(flags, {"fast": "--speed 2"}).run()

    assert (report.status, report.gain_pct, report.launches) == ("failed", None, 1 + ("exit" in flags))
    assert why in report.reason
    assert (report.phases[0].status, report.phases[1].status) == ("failed", "skipped")
    assert (project.workspace.session_folder(report.session) / "report.md").exists()


def test_another_listener_on_the_port_is_never_measured(project, monkeypatch):
    project.write(server={"command": ["sh", "-c", "sleep 1; exit 1", "{port}"]})
    with fake_server("--record", project.folder / "requests") as url:
        monkeypatch.setattr(LocalHost, "free_port", lambda _: int(url.rpartition(":")[2]))
        report = project.run()

    assert [(launch.outcome, launch.score) for launch in project.launches()] == [("aborted", None)] * 2
    assert "held by a process that this launch did not start" in report.reason
    assert not (project.folder / "requests").exists()


def test_a_child_that_outlives_its_leader_serves_and_is_stopped(project):
    report = project.write("--child detached --leader-exits", budget={"launches": 2}).run()

    assert report.baseline_score > 0
    assert project.survivors() == []


def test_a_winner_over_a_limit_is_refused(project):
    variants = {"late start": "--speed 1 --token-ms 0.1 --prefill-ms 15"}
    report = project.write("--token-ms 25", variants, limits={"ttft_p90_ms": 200}).run()

    assert row(report, "late start").verdict == "refused"
    assert "ttft_p90_ms" in row(report, "late start").reason
    assert row(report, "late start").gain_pct > 0


@pytest.mark.parametrize(("then", "why"), [("print(0.5)", "scores it 0.5"), ("print('0.4 ± 0.95')", "gave no score")])
def test_the_users_evaluation_gates_a_keep(project, then, why):
    script = f"import os\nif os.path.exists('once'): {then}\nelse: open('once', 'w'); print('accuracy: 0.9')"
    report = project.write(variants={"fast": "--speed 2"}, quality={"command": [sys.executable, "-c", script]}).run()

    assert (report.kept, row(report, "fast").verdict) == ([], "refused")
    assert why in row(report, "fast").reason


def test_a_server_that_hangs_in_mid_stream_is_truncated_and_cannot_win(project):
    report = project.write(variants={"hangs": "--break-stream hang"}, workload={"round_seconds": 2}).run()

    assert (report.status, report.kept) == ("complete", [])
    assert {launch.outcome for launch in project.launches() if launch.candidates} == {"truncated"}


def test_an_agentic_workload_hits_the_prefix_cache_or_is_refused(project):
    workload = {"kind": "agentic", "conversations": 2, "turns": 3, "input_tokens": 64, "output_tokens": 8}
    report = project.write(workload=workload, budget={"launches": 1}).run()

    assert report.objective == "interactivity"
    assert project.launches()[0].metrics.cache_hit_rate > 0.2
    assert len(project.ledger().get(Requests, "001").rounds[0]) == 6
    assert "prefix cache is off" in project.write("--no-prefix-cache", workload=workload).run().reason


@pytest.mark.slow
def test_120_proposals_that_hold_26_configurations_screen_26(project):
    spellings = ("--a {0} --speed 0.25", "--speed=0.250 --a={0}", "--a {0}.0 --speed .25", "--speed 0.25 --a {0}")
    variants = {f"try {n}": spellings[n // 26 % 4].format(n % 26) for n in range(120)}
    report = project.write("--token-ms 0.5", variants).run()

    screened = [launch.candidates for launch in project.launches() if launch.role == "screen" and launch.candidates]
    assert len(screened) == len(set(screened)) == 26
    assert list(verdicts(report).values()).count("skipped") == 94


def test_a_long_grid_ends_on_time_with_a_report(project):
    report = project.write(explore={"grid": {"--a": list(range(500))}}, budget={"minutes": 0.2}).run()

    assert report.status == "complete"
    assert max(launch.started_at for launch in project.launches()) - project.launches()[0].started_at < 12
    assert len(report.candidates) == 500


def test_secrets_reach_the_server_and_no_file(project):
    project.write("--api-key sk-0123456789", server={"env": {"HF_TOKEN": "hf_abcdefghij"}}, budget={"launches": 1})
    report = project.run()

    assert report.status == "complete"
    assert "sk-0123456789" in project.starts()[0]["argv"]
    stored = b"".join(path.read_bytes() for path in project.workspace.folder.rglob("*") if path.is_file())
    assert b"sk-0123456789" not in stored
    assert b"hf_abcdefghij" not in stored
    assert '"${API_KEY:?' in report.command


def test_each_flag_of_a_stack_is_read_back_under_its_own_candidate(project):
    project.write(variants={"speed": "--speed 2", "boost": "--boost 2"}, budget={"launches": 8}).run()

    both = next(launch for launch in project.launches() if len(launch.candidates) == 2)
    assert {name: effect.reason for name, effect in both.own_effects.items()} == {
        "speed": "--speed: the server does not report it",
        "boost": "--boost: the server does not report it",
    }


def test_what_a_server_logs_as_it_is_stopped_is_no_evidence(project):
    farewell = r'"Traceback (most recent call last):\nRuntimeError: stopped"'
    (project.folder / "server.py").write_text(server_with('leave(flags, 0, "stopped")', f"leave(flags, 0, {farewell})"))
    command = [sys.executable, "server.py", "--port", "{port}"]

    project.write(server={"command": command}, budget={"launches": 1}).run()

    assert (
        "Traceback"
        in (project.workspace.session_folder(project.ledger().session) / "launches/001/server.log").read_text()
    )
    states = {each.rule: each.state for each in project.ledger().get(Evidence, "kernel_agent").findings}
    assert states["server.traceback"] == "not_detected"
