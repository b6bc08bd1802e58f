"""What a session came to: `report.json`, and the entries behind it."""

import statistics
from dataclasses import dataclass

from servetune.errors import LedgerError
from servetune.evidence import Evidence, Gap
from servetune.ledger import Book, entries
from servetune.ledger.entries import (
    Conditions,
    Curves,
    Deployment,
    Launch,
    Opening,
    Overlap,
    Phase,
    PhaseStatus,
    Progress,
    Status,
    Trend,
)
from servetune.planning import Standing
from servetune.records import Record
from servetune.report.script import command_line
from servetune.variants import Kind
from servetune.verdicts import Headline, Ruling, Verdict
from servetune.workspace import Workspace


class CandidateRow(Record):
    name: str
    kind: Kind
    verdict: Verdict
    reason: str
    gain_pct: float | None
    gain_interval_pct: tuple[float, float] | None
    changes_numerics: bool
    launches: tuple[str, ...]
    overlaps_measured: Overlap | None


class Report(Record):
    """`report.json`. It may gain fields, and never loses or changes one."""

    format: int = 1
    session: str
    name: str
    status: Status
    reason: str | None
    objective: str
    gain_pct: float | None
    gain_interval_pct: tuple[float, float] | None
    kept: list[str]
    baseline_score: float | None
    noise_pct: float | None
    detectable_pct: float | None
    launches: int
    minutes: float
    command: str | None
    caveats: list[str]
    phases: list[Phase]
    candidates: list[CandidateRow]
    gaps: list[Gap]
    sweep: Curves | None
    since_last: Trend | None
    series: list[str]
    """The kept patches, as files for `git am`."""
    folder: str


@dataclass(frozen=True)
class Story:
    report: Report
    opening: Opening
    conditions: Conditions | None
    launches: list[Launch]
    headline: Headline | None
    deployment: Deployment | None
    evidence: Evidence | None
    script_diff: str

    @property
    def refused_winners(self) -> list[CandidateRow]:
        return [row for row in self.report.candidates if row.verdict is Verdict.REFUSED and (row.gain_pct or 0) > 0]


def status_of(workspace: Workspace, book: Book) -> Progress:
    progress = book.get(entries.PROGRESS) or Progress(status=Status.RUNNING)
    if progress.status is Status.RUNNING and not workspace.is_running(book.session):
        reason = "its process was killed; `servetune resume` continues it"
        return progress.model_copy(update={"status": Status.INTERRUPTED, "reason": reason})
    return progress


def story_of(workspace: Workspace, book: Book) -> Story:
    if (opening := book.get(entries.OPENING)) is None:
        raise LedgerError(f"session {book.session} was stopped before it stored its spec; run the spec again")
    progress, launches = status_of(workspace, book), list(book.all(entries.LAUNCH).values())
    headline, deployment = book.get(entries.HEADLINE), book.get(entries.DEPLOYMENT)
    standing, phases = book.get(entries.STANDING) or Standing(), book.all(entries.PHASE)
    baseline = [
        each.score for each in launches if each.score and each.scored and not each.candidates and not each.refusal
    ]
    evidence = next(reversed(book.all(entries.EVIDENCE).values()), None)
    script, series, overlaps = book.get(entries.SCRIPT), book.get(entries.SERIES), book.all(entries.OVERLAP)
    report = Report(
        session=book.session,
        name=opening.spec.name,
        status=progress.status,
        reason=progress.reason or (headline.reason if headline else None),
        objective=opening.spec.goal,
        gain_pct=headline.gain_pct if headline else 0 if baseline else None,
        gain_interval_pct=headline.interval_pct if headline else None,
        kept=[candidate.name for candidate in headline.stack] if headline else [],
        baseline_score=statistics.geometric_mean(baseline) if baseline else None,
        noise_pct=standing.noise_pct,
        detectable_pct=standing.detectable_pct,
        launches=sum(launch.started for launch in launches),
        minutes=progress.spent_s / 60,
        command=command_line(deployment) if deployment else None,
        caveats=[caveat.text for caveat in book.all(entries.CAVEAT).values()]
        + list(series.notes[1:] if series else ()),
        phases=[phases.get(name) or _not_reached(name) for name in entries.PHASES],
        candidates=[
            _row(ruling, overlaps, concluded=headline is not None) for ruling in book.all(entries.RULING).values()
        ],
        gaps=list(evidence.gaps) if evidence else [],
        sweep=book.get(entries.SWEEP),
        since_last=book.get(entries.TREND),
        series=[str(file) for file in series.files] if series else [],
        folder=str(workspace.session_folder(book.session)),
    )
    conditions = book.get(entries.CONDITIONS)
    return Story(report, opening, conditions, launches, headline, deployment, evidence, script.diff if script else "")


def _not_reached(name: str) -> Phase:
    return Phase(name=name, status=PhaseStatus.SKIPPED, reason="the session did not reach it")


def _row(ruling: Ruling, overlaps: dict[str, Overlap], *, concluded: bool) -> CandidateRow:
    verdict, reason = ruling.verdict, ruling.reason
    if verdict is Verdict.KEPT and not concluded:
        verdict, reason = Verdict.UNCONFIRMED, f"{reason}; the session has not reached its final comparison"
    return CandidateRow(
        name=ruling.candidate.name,
        kind=ruling.candidate.kind,
        verdict=verdict,
        reason=reason,
        gain_pct=ruling.gain_pct,
        gain_interval_pct=ruling.interval_pct,
        changes_numerics=ruling.candidate.changes_numerics,
        launches=ruling.launches,
        overlaps_measured=overlaps.get(ruling.candidate.name),
    )
