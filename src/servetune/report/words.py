"""The sentences that the terminal, the Markdown and the page share."""

from servetune.ledger.entries import Status
from servetune.report.summary import Report


def percent(value: float | None) -> str:
    return "" if value is None else f"{value:+.1f}%"


def interval(ends: tuple[float, float] | None) -> str:
    return "" if ends is None else f"{ends[0]:+.1f}% to {ends[1]:+.1f}%"


def headline(report: Report) -> str:
    if report.kept:
        return f"{percent(report.gain_pct)} {report.objective} (95% interval {interval(report.gain_interval_pct)})"
    if report.status is Status.COMPLETE:
        return "No gain was confirmed: the defaults stand"
    return f"No result: the session {'is' if report.status is Status.RUNNING else 'ended as'} {report.status}"


def noise(noise_pct: float | None, detectable_pct: float | None) -> str:
    if noise_pct is None:
        return "The noise is unknown, since the baseline was not measured twice."
    if detectable_pct is None:
        return f"Noise is {noise_pct:.1f}% a launch. The budget cannot pay for the pairs that confirm a gain."
    return f"Noise is {noise_pct:.1f}% a launch. The smallest gain that the budget can detect is {detectable_pct:.1f}%."
