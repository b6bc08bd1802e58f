"""What a report leads with: how much faster, what to change, how sure, and what to do next."""

from servetune.ledger.records.candidates import Verdict
from servetune.ledger.records.session import Status
from servetune.report.candidates import ranked
from servetune.report.summary import Report
from servetune.report.wording import count, interval, number, percent
from servetune.verdicts.objectives import OBJECTIVES

MOST_NAMES = 3


def how_much(report: Report) -> str:
    before, unit = number(report.baseline_score), OBJECTIVES[report.objective].unit
    if not before:
        return "Unknown: the baseline was not measured."
    if not report.kept:
        return f"Nothing was proven faster than the baseline, at {before} {unit}."
    return f"{percent(report.gain_pct)} against the baseline: from {before} to {number(report.tuned_score)} {unit}."


def what_to_change(report: Report) -> str:
    rows = [row for row in report.candidates if row.name in report.kept]
    if not rows:
        return "Keep the baseline as it is." if report.command else "Nothing yet."
    return "Apply " + ", ".join(f"{row.name} ({row.change})" if row.change else row.name for row in rows) + "."


def how_sure(report: Report) -> str:
    if report.kept:
        unseen = [row.name for row in report.candidates if row.effect_unseen]
        return (
            f"It is proven on fresh pairs of launches, with a 95% interval of {interval(report.gain_interval_pct)}. "
            "It passed every check that the session made of its answers."
            + (f" The server did not show that {_some(unseen)} took effect." if unseen else "")
        )
    if report.status is not Status.COMPLETE:
        return "The session has not finished, so nothing is proven."
    if report.detectable_pct is None:
        return "The session was too short to rule out a gain."
    return f"A gain of under {report.detectable_pct:.1f}% could have been missed."


def next_steps(report: Report) -> list[str]:
    """The likeliest to pay first."""
    rows, steps = ranked(report.candidates), []
    if report.status not in (Status.COMPLETE, Status.RUNNING):
        steps.append(f"Finish the session: servetune resume {report.session}")
    advice = {
        "Give more time to what looked faster and is not proven": [r for r in rows if r.verdict is Verdict.UNCONFIRMED],
        "Mend what crashed, and run it again": [r for r in rows if r.crashed],
        "Mend or leave out what was faster but failed a gate": [r for r in rows if r.refused_winner],
        "Try the stack without what was never shown to matter": [r for r in rows if r.never_shown_to_matter],
    }
    steps += [f"{what}: {_some([row.name for row in own])}." for what, own in advice.items() if own]
    steps += [f"For {gap.subject}: {gap.remedy}" for gap in report.gaps[:1] if gap.remedy]
    if not steps and report.status is Status.COMPLETE and not report.more_time:
        steps.append("Add variants or patches to the spec, and run it again.")
    return steps


def more_time(report: Report) -> str | None:
    if report.status is not Status.COMPLETE:
        return None
    if not (offer := report.more_time):
        return "No candidate is left open, so more time would settle nothing."
    proves = f" That can prove a gain of about {offer.provable_pct:.1f}% or more." if offer.provable_pct else ""
    lead = max((row.gain_pct or 0 for row in report.candidates if row.verdict is Verdict.UNCONFIRMED), default=0)
    if 0 < lead < (offer.provable_pct or 0):
        proves += f" The best lead is only ≈ {percent(lead)}, so expect it to need more time, or several sessions."
    return (
        f"Another {count(offer.minutes, 'minute')} would pay for about {count(offer.launches, 'launch')}, "
        f"on {count(offer.open_candidates, 'open candidate')}.{proves}"
    )


def resume_command(report: Report) -> str | None:
    offer = report.more_time
    return f"servetune resume {report.session} --minutes {offer.minutes}" if offer else None


def _some(names: list[str]) -> str:
    return ", ".join(names[:MOST_NAMES]) + (f" and {len(names) - MOST_NAMES} more" if names[MOST_NAMES:] else "")
