"""The commands that read the ledger."""

from datetime import datetime
from pathlib import Path

from servetune.cli.output import say, say_json, say_table
from servetune.ledger.entries import HEADLINE, LAUNCH, OPENING
from servetune.report import Report, status_of, words, write_report
from servetune.workspace import Workspace

MOST_ROWS = 200


def sessions(folder: Path, json: bool) -> None:
    workspace, rows = Workspace(folder), []
    for book in workspace.books():
        opening, headline = book.get(OPENING), book.get(HEADLINE)
        started = opening and datetime.fromtimestamp(opening.started_at).astimezone().isoformat(timespec="seconds")
        rows.append(
            {
                "session": book.session,
                "name": opening and opening.spec.name,
                "started": started,
                "status": status_of(workspace, book).status,
                "launches": book.count(LAUNCH),
                "gain_pct": headline and headline.gain_pct,
            }
        )
    if json:
        say_json(rows)
    elif rows:
        shown = [[f"{cell:+.1f}%" if isinstance(cell, float) else cell for cell in row.values()] for row in rows]
        say_table(("Session", "Name", "Started", "Status", "Launches", "Gain"), shown)
    else:
        say(f"There are no sessions in {workspace.folder}.")


def report(session: str | None, folder: Path, json: bool) -> None:
    workspace = Workspace(folder)
    show(write_report(workspace, workspace.find(session)).report, json)


def show(report: Report, json: bool) -> None:
    if json:
        say_json(report)
        return
    if report.candidates:
        rows = [(c.name, c.verdict, words.percent(c.gain_pct), c.reason) for c in report.candidates[:MOST_ROWS]]
        say_table(("Candidate", "Verdict", "Gain", "Why"), rows)
        if len(report.candidates) > MOST_ROWS:
            say(f"The report has {len(report.candidates) - MOST_ROWS} more.")
    say(words.headline(report), "bold")
    if report.reason and not report.kept:
        say(f"Why: {report.reason}")
    if report.baseline_score is not None:
        say(
            f"{report.launches} launches in {report.minutes:.1f} minutes. "
            + words.noise(report.noise_pct, report.detectable_pct)
        )
    if report.command:
        say(f"Deploy: {report.command}")
    say(f"Report: {Path(report.folder, 'report.md')}")
