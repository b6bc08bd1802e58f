"""The sentences that the terminal, the Markdown and the page share."""

from collections.abc import Mapping
from datetime import datetime
from pathlib import Path

from servetune.common.records import digest
from servetune.ledger.records.candidates import Verdict
from servetune.ledger.records.evidence import Roofline
from servetune.ledger.records.launches import Answer
from servetune.ledger.records.session import UNFINISHED, Conditions, Curve, Phase, Status, Trend
from servetune.report.candidates import CandidateRow
from servetune.report.summary import Report, SessionSummary
from servetune.verdicts.objectives import OBJECTIVES

HISTORY = (
    "Baseline is the server as the spec starts it, and tuned is the same with that session's proven changes. "
    "A regression is a fall of the tuned score, against earlier sessions with the same settings, by more than the "
    "noise between them explains. A dotted line marks a change of engine build, model, hardware or data set."
)
_SEEN = {
    Answer.YES: "Seen to take effect",
    Answer.NO: "Did not take effect",
    Answer.UNKNOWN: "Could not tell if it took effect",
}
_NOT_KEPT = {
    "lead": "Not kept: it looked faster, but that is not proven.",
    "refused": "Not kept: it failed a check of its answers, its errors or your limits, so its speed does not count.",
    "superseded": "Not kept: it adds too little beside what was chosen.",
    "not better": "Not kept: it gains too little, or nothing.",
    "inconclusive": "Not kept: the noise hid whether it gains enough.",
    "crashed": "Not kept: its server died or did not start.",
}
_PLURALS = {"launch": "launches"}
_SERVING = {
    "capacity_per_s": "Capacity, requests/s",
    "goodput_per_s": "Goodput, requests/s",
    "output_tokens_per_s": "Output tokens/s",
    "devices": "Devices",
    "output_tokens_per_s_per_device": "Output tokens/s per device",
    "cost_per_million_tokens": "Cost of a million output tokens",
    "queue_mean": "Requests waiting, mean",
    "kv_use_max": "KV cache in use at the peak, %",
    "preemptions": "Preemptions in a round",
    "cache_hit_rate": "Prefix cache hits, %",
    "draft_acceptance": "Drafted tokens accepted, %",
    "power_w": "Power, W",
    "memory_gb": "Device memory at the peak, GB",
}


def number(value: float | None) -> str:
    """To three figures, or whole if it has more."""
    return "" if value is None else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def count(how_many: int, thing: str) -> str:
    return f"{how_many:,} {thing if how_many == 1 else _PLURALS.get(thing, thing + 's')}"


def duration(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds:.1f} s" if seconds < 90 else f"{seconds / 60:,.1f} min"


def moment(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp).astimezone().isoformat(timespec="seconds")


def percent(value: float | None) -> str:
    return "" if value is None else f"{value:+.1f}%"


def interval(ends: tuple[float, float] | None) -> str:
    return "" if ends is None else f"{ends[0]:+.1f}% to {ends[1]:+.1f}%"


def headline(report: Report) -> str:
    if report.kept:
        return f"{percent(report.gain_pct)} {report.objective} (95% interval {interval(report.gain_interval_pct)})"
    if report.status is Status.COMPLETE:
        return "No gain was confirmed: the defaults stand"
    verb = {Status.RUNNING: "is ", Status.FAILED: ""}.get(report.status, "was ")
    return f"No result: the session {verb}{report.status}"


def noise(noise_pct: float | None, detectable_pct: float | None) -> str:
    if noise_pct is None:
        return "The noise is unknown, since too few launches were repeated."
    if detectable_pct is None:
        return f"Noise is {noise_pct:.1f}% a launch. The budget cannot pay for the pairs that confirm a gain."
    return f"Noise is {noise_pct:.1f}% a launch. The smallest gain that the budget can detect is {detectable_pct:.1f}%."


def why(report: Report) -> str | None:
    """Only what the headline does not already say."""
    if report.status is Status.COMPLETE and (report.kept or not report.gain_launches):
        return None
    return report.reason


def cost(report: Report) -> str:
    spent = f"{count(report.launches, 'launch')} in {duration(60 * report.minutes)}."
    return f"{spent} {noise(report.noise_pct, report.detectable_pct)}" if report.baseline_score else spent


def capacity(report: Report) -> str | None:
    if not (report.capacity and report.capacity.baseline_per_s):
        return None
    before, after = number(report.capacity.baseline_per_s), number(report.capacity.tuned_per_s)
    return f"Within the limits it serves {after} requests a second{f', and the baseline {before}' * bool(report.kept)}."


def serving(report: Report) -> list[tuple[str, str, str]]:
    """The label of each figure that is known, with its value for the baseline and for the final stack."""
    rows = []
    for name, label in _SERVING.items():
        values = [getattr(side, name) for _, side in report.serving or ()]
        if any(value is not None for value in values):
            scale = 100 if label.endswith("%") else 1
            before, after = ("unknown" if value is None else number(scale * value) for value in values)
            rows.append((label, before, after))
    return rows


def series(report: Report) -> list[str]:
    """From the report's folder, wherever the workspace was when they were written."""
    return [Path(file).as_posix().rpartition(f"/{report.session}/")[2] for file in report.series]


def curve(found: Curve) -> str:
    frontier = ", ".join(map(str, found.frontier)) or "none"
    load = f"It meets the limits up to concurrency {found.highest_load}."
    return f"{load if found.highest_load else 'It fails at its lowest concurrency.'} On the frontier: {frontier}."


def effect(row: CandidateRow) -> str:
    return f"{_SEEN[row.took_effect.answer]}: {row.took_effect.reason}" if row.took_effect else ""


def verdict(row: CandidateRow) -> str:
    """In a word that fits its figure. `words.toml` explains each."""
    if row.verdict is Verdict.UNMEASURED:
        return "crashed" if row.crashed else "unmeasured" if row.gain_pct is None else "failed"
    if row.verdict is Verdict.UNCONFIRMED:
        return "lead"
    return "superseded" if row.superseded else row.verdict.replace("_", " ")


def not_kept(row: CandidateRow) -> str:
    """Why, in words that need no glossary. Empty where its reason is plain enough."""
    if verdict(row) == "not better" and row.gain_interval_pct and row.gain_interval_pct[1] < 0:
        return "Not kept: it is slower."
    return _NOT_KEPT.get(verdict(row), "")


def phase_status(phase: Phase, report: Report) -> str:
    """One that has only begun is stored as failed, and shown as its session is: running, cancelled or interrupted."""
    return report.status if phase.reason == UNFINISHED else phase.status


def gain(row: CandidateRow) -> str:
    """An estimate is marked as one."""
    return "" if row.shown_gain_pct is None else f"{'' if row.paired_with else '≈ '}{percent(row.gain_pct)}"


def notes(row: CandidateRow, report: Report) -> list[str]:
    """What else is known of a candidate, besides its verdict's reason."""
    found = [f"Measured against {row.paired_with}"] if row.paired_with else []
    found += [effect(row)] if row.took_effect else []
    if row.name in report.kept and round(row.gain_pct or 0, 1) > round(report.gain_pct or 0, 1):
        why = "comes from other launches, and changes can overlap" if row.paired_with else "is only an estimate"
        found.append(f"This part is above the whole gain because it {why}; go by the whole")
    if row.origin.startswith("session "):
        found.append(f"It is not in the spec: it was kept or was a lead in {row.origin}")
    if (sampled := row.request_sampling) and sampled.interval_pct:
        found.append(
            f"Launch {sampled.launch} against {sampled.against}: {percent(sampled.gain_pct)}, 95% bootstrap interval "
            f"{interval(sampled.interval_pct)}. It covers {sampled.covers}"
        )
    if row.commit:
        found.append(f"At commit {row.commit}")
    if row.loss_pct is not None:
        found.append(f"Perplexity {percent(row.loss_pct)} against the baseline's weights")
    if other := row.overlaps_measured:
        found.append(f"Shares {other.share:.0%} of its lines with {other.patch}, which was ruled {other.verdict}")
    return found


def doubts(summary: SessionSummary) -> list[str]:
    """What to distrust: first what bears on the stack to deploy, then the session's own warnings."""
    report, found = summary.report, []
    for row in summary.kept:
        if row.never_shown_to_matter:
            found.append(f"{row.name} was kept with the others, and was never shown to matter by itself.")
        if row.changes_numerics:
            found.append(f"{row.name} changes numerics, so check its answers on your own tasks too.")
        if row.took_effect and row.effect_unseen:
            found.append(f"{row.name} measured faster, but was not seen to take effect ({row.took_effect.reason}).")
    if leads := [row for row in summary.ranked if row.verdict is Verdict.UNCONFIRMED]:
        others = f" and {count(len(leads) - 1, 'other')}" if leads[1:] else ""
        found.append(f"{leads[0].name}{others} looked better without being confirmed. A lead is not a result.")
    if report.serving and report.serving.baseline.devices != report.serving.tuned.devices:
        before, after = (number(side.devices) for _, side in report.serving)
        shared = summary.spec.cost.per_device and OBJECTIVES[report.objective].adds_up
        found.append(f"The devices go from {before} to {after}, and the gain is {'' if shared else 'not '}per device.")
    searches = [[each.held for each in launch.rounds if each.rate] for side in summary.sides for launch in side]
    if report.capacity and any(False not in held for held in searches):
        found.append("Some launches held the limits at every rate that they tried, so their capacity may be higher.")
    drift, bar = report.baseline_drift_pct or 0, summary.spec.budget.keep_pct
    if abs(drift) > max(bar, 3 * (report.noise_pct or 0)):
        found.append(f"The baseline drifted by {percent(drift)}. Pairs cancel drift, and screening figures may not.")
    return found + report.caveats


def since_last(trend: Trend) -> str:
    shift = trend.shift
    what = "The best score" if shift.sessions == 1 else "The best score of this session and the last"
    earlier = f"the mean of {shift.earlier_sessions} sessions up to" if shift.earlier_sessions > 1 else "session"
    return (
        f"{what} moved by {percent(shift.change_pct)} ({interval(shift.interval_pct)}) against {earlier} "
        f"{trend.since}, which is {'a' if shift.regressed else 'no'} regression."
    )


def roofline(found: Roofline) -> str:
    if found.ceiling_tokens_per_s is None:
        return f"There is no roofline: {found.unknown}."
    shares = {"the baseline": found.baseline_share, "the final stack": found.final_share}
    reached = "".join(f"; {who} reaches {share:.0%} of it" for who, share in shares.items() if share is not None)
    return (
        f"Roofline: {number(found.bandwidth_gb_s)} GB/s of memory bandwidth gives one sequence a ceiling of "
        f"{number(found.ceiling_tokens_per_s)} tokens/s{reached}."
    )


def provenance(summary: SessionSummary) -> dict[str, str]:
    opening, conditions, spec = summary.opening, summary.ledger.get(Conditions), summary.spec
    version = next((each.engine_version for each in summary.launches if each.engine_version), "version unknown")
    workload = spec.workload.model_dump(exclude_defaults=True) | {"kind": spec.workload.kind}
    sizes = ("conversations", "turns") if spec.workload.agentic else ("requests",)
    if spec.workload.dataset:
        workload |= spec.workload.model_dump(include={sizes[0], "concurrency"})
    elif not spec.workload.trace:
        workload |= spec.workload.model_dump(include={*sizes, "concurrency", "input_tokens", "output_tokens"})
    hardware = conditions.hardware.model_dump(exclude_none=True) if conditions else {}
    facts = {
        "Session": f"{summary.report.session}, started {moment(opening.started_at)}",
        "Model": spec.server.model,
        "Engine": f"{spec.server.engine}, {version}",
        "Workload": _listed(workload),
        "Hosts": ", ".join(dict.fromkeys(each.host for each in summary.launches)),
        "Hardware": _listed(hardware),
        "Digests": _digests(conditions, spec.workload.identity()) if conditions else "",
        "Budget": _listed(spec.budget.model_dump(exclude_none=True)),
        "Spec": str(opening.spec_file or ""),
        "Flow runs": ", ".join(dict.fromkeys(each.flow_run for each in summary.launches if each.flow_run)),
        "servetune": opening.servetune,
    }
    return {name: fact for name, fact in facts.items() if fact}


def _digests(found: Conditions, workload: str) -> str:
    sent = digest(workload, found.trace)
    return f"model {found.model}, hardware {found.hardware.identity}, engine build {found.build}, workload {sent}"


def _listed(values: Mapping[str, object]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in values.items())
