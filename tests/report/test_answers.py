"""A report that is read cold says what to deploy, how sure that is, and why the rest was not kept."""

import csv
import json
import re
from pathlib import Path

import pytest

from servetune.cli.reports import show
from servetune.ledger.records.candidates import Verdict
from servetune.ledger.records.launches import Metrics, Round
from servetune.ledger.records.session import UNFINISHED, Estimates, Phase
from servetune.ledger.workspace import Workspace
from servetune.report import artifact_pages, wording, write_report
from servetune.report.candidates import CandidateRow
from support.ledgers import Written

TAIL = "loading weights\ntorch.OutOfMemoryError: CUDA out of memory"


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    written = Written(Workspace(tmp_path_factory.mktemp("workspace")))
    written.launch(score=108)
    written.launch(score=50, short=True)
    written.rule("wrong", "refused", 90, [written.launch("wrong", score=190, refusal="its answers differ")])
    written.rule("hope", "unconfirmed", 12, [written.launch("hope", score=112)], origin="session one-off")
    written.rule("rival", "not_better", 25, [written.launch("rival", score=125)])
    crash = written.launch("oom", score=None, cause="server", failure="it exited", log_tail=TAIL)
    written.rule("oom", "unmeasured", 77, [written.launch("oom", score=177), crash], reason="it exited")
    written.entries.append(Estimates(noise_pct=2, detectable_pct=7))
    return write_report(written.workspace, written.end(written.keep("fast")).ledger)


def pages(summary):
    """The page's text and the Markdown."""
    html, markdown = (Path(summary.report.folder, f"report.{kind}").read_text() for kind in ("html", "md"))
    return re.sub("<[^>]+>", "", html), markdown


def test_three_answers_come_first_and_then_what_to_do_next(mixed):
    order = ["How much faster", "What to change", "How sure", "What to try next", "not proven: hope", "again: oom"]
    order += ["about 13 launches", "servetune resume written --minutes 13", "What to deploy"]
    for text in pages(mixed):
        assert [text.index(part) for part in order] == sorted(text.index(part) for part in order)


def test_the_scores_read_the_same_everywhere_and_leave_out_a_short_round(mixed, capsys):
    report = mixed.report
    show(report, json=False)

    assert report.baseline_score == pytest.approx((108 * 100**3) ** 0.25)
    assert [side.output_tokens_per_s for _, side in report.serving] == [report.baseline_score, report.tuned_score]
    for text in (*pages(mixed), capsys.readouterr().out):
        assert "+30.0% against the baseline: from 102 to 133 tokens/s." in text


def test_a_short_round_is_marked_in_the_table_the_plot_and_the_csv(mixed):
    html = Path(mixed.report.folder, "report.html").read_text()
    rows = csv.DictReader(Path(mixed.report.folder, "launches.csv").read_text().splitlines())

    assert html.count(">short round</span>") == html.count(">short round</text>") == 1
    assert [row["id"] for row in rows if row["short"] == "True"] == ["002"]


def test_each_figure_is_marked_as_proven_or_estimated_and_fits_its_verdict(mixed):
    said = {row.name: f"{wording.gain(row)} {wording.verdict(row)}".strip() for row in mixed.ranked}

    assert said == {
        **{"fast": "+30.0% kept", "hope": "≈ +12.0% lead", "wrong": "≈ +90.0% refused"},
        **{"rival": "≈ +25.0% superseded", "oom": "crashed"},
    }
    for text in pages(mixed):
        explained = text.rpartition("What the words mean")[2].lower()
        assert [words for words in said.values() if words.split()[-1] not in explained] == []
        assert "+77.0%" not in text
        assert "Measured against baseline" in text
        assert "was a lead in session one-off" in text


def test_the_page_says_plainly_why_each_other_candidate_was_not_kept(mixed):
    html, markdown = pages(mixed)

    assert "did not start.--oom it exited" in html
    assert "did not start. In detail: it exited | --oom |" in markdown
    for text in (html, markdown):
        assert text.count("Not kept: ") == 4
        assert "servetune export written --to DIR" in text


@pytest.mark.parametrize(("gain", "warned"), [(3, True), (30, False)])
def test_more_time_is_not_promised_to_settle_a_lead_that_is_too_small(tmp_path, gain, warned):
    written = Written(Workspace(tmp_path))
    written.rule("hope", "unconfirmed", gain, [written.launch("hope", score=100 + gain)])
    written.entries.append(Estimates(noise_pct=3, detectable_pct=12))

    for text in pages(write_report(written.workspace, written.end().ledger)):
        assert ("expect it to need more time" in text) is warned


@pytest.mark.parametrize(("ends", "said"), [((-28, -9), "is slower."), ((-5, 0.5), "gains too little, or nothing.")])
def test_a_clear_loss_is_called_slower(mixed, ends, said):
    row = mixed.kept[0].model_copy(update={"verdict": Verdict.NOT_BETTER, "gain_interval_pct": ends})

    assert wording.not_kept(row) == f"Not kept: it {said}"


def test_a_phase_that_was_cut_short_is_not_shown_as_failed(tmp_path):
    written = Written(Workspace(tmp_path))
    written.entries.append(Phase(name="baseline", status="failed", reason=UNFINISHED))

    html, markdown = pages(write_report(written.workspace, written.end(status="cancelled").ledger))

    assert "Phase baseline cancelled" in html
    assert "| baseline | cancelled |" in markdown


def test_a_part_above_the_whole_says_why(mixed):
    (kept,) = mixed.kept
    estimate = CandidateRow(**dict(kept) | {"gain_pct": 45, "paired_with": None})

    assert "above the whole gain because it is only an estimate" in str(wording.notes(estimate, mixed.report))
    assert "above the whole" not in str(wording.notes(kept, mixed.report))


def test_artifacts_hold_the_plots_and_a_crashs_last_lines(mixed):
    found = artifact_pages(mixed)

    assert TAIL in found["crashes"][1]
    assert found["plots"][1].count("data:image/png") == 3


def test_a_keep_that_was_never_shown_to_matter_is_named(tmp_path):
    written = Written(Workspace(tmp_path))
    kept = written.keep("idle")
    written.entries.append(kept.model_copy(update={"shown_to_matter": False}))

    for text in pages(write_report(written.workspace, written.end(kept).ledger)):
        assert "without what was never shown to matter: idle" in text
        assert "more time would settle nothing" in text


def test_the_capacity_curve_has_a_dot_for_each_rate(tmp_path):
    written = Written(Workspace(tmp_path), objective="capacity", limits={"ttft_p95_ms": 500})
    tried = {8: 0.4, 11: 0.9, 14: 6}
    rounds = [Round(concurrency=8, metrics=Metrics(), rate=r, over_limit=n, held=n < 1) for r, n in tried.items()]
    written.launch(score=11.5, rounds=rounds)
    folder = Path(write_report(written.workspace, written.end().ledger).report.folder)
    curve = re.search('<figure aria-label="How near.*?</figure>', (folder / "report.html").read_text(), re.DOTALL)[0]

    assert curve.count('href="#launch-001"') == 3
    assert "baseline, 11.5" in curve


def test_a_cancelled_session_has_no_gain(tmp_path):
    written = Written(Workspace(tmp_path))
    written.keep("fast")
    summary = write_report(written.workspace, written.end(status="cancelled").ledger)
    report = json.loads(Path(summary.report.folder, "report.json").read_text())

    assert (report["baseline_score"], report["gain_pct"], report["tuned_score"]) == (pytest.approx(100), None, None)
    assert all("servetune resume written" in text for text in pages(summary))
