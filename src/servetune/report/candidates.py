"""Each candidate's verdict, with what its launches add to it."""

from collections.abc import Iterable, Mapping

from servetune.common.records import Record
from servetune.ledger.records.candidates import (
    Candidate,
    CandidateVerdict,
    Change,
    Kind,
    Overlap,
    Patch,
    PatchCheck,
    Verdict,
)
from servetune.ledger.records.launches import Answer, Cause, Effect, Launch, Requests
from servetune.ledger.records.session import Headline
from servetune.ledger.store import SessionLedger

MOST_LEADS = 10
"""Only the best leads are resampled, since each takes thousands of draws."""
_RANKS = {verdict: rank for rank, verdict in enumerate(Verdict)}


class RequestSampling(Record):
    """A comparison of one launch with one other, by a bootstrap over their requests. It confirms nothing."""

    launch: str
    against: str
    gain_pct: float
    interval_pct: tuple[float, float]
    covers: str


class CandidateRow(Record):
    """One candidate in `report.json`."""

    name: str
    kind: Kind
    verdict: Verdict
    reason: str
    gain_pct: float | None
    gain_interval_pct: tuple[float, float] | None
    changes_numerics: bool
    launches: tuple[str, ...]
    overlaps_measured: Overlap | None
    change: str
    origin: str
    took_effect: Effect | None
    """Only of a kept one."""
    request_sampling: RequestSampling | None
    """Only of an unconfirmed one that was launched once, with 30 requests or more."""
    paired_with: str | None = None
    """The stack that fresh pairs measured its gain against. None if its gain is an estimate from screening."""
    shown_to_matter: bool | None = None
    """For one of several that were kept together, whether screening showed a gain of its own."""
    superseded: bool = False
    """It is not better for all its gain, since it adds too little beside what was chosen."""
    crashed: str | None = None
    """Of an unmeasured one, the launch in which its server died or did not start."""
    loss_pct: float | None = None
    """Only of one with other weights: how far their perplexity lies above the baseline's."""
    commit: str | None = None
    """Only of a pull request."""

    @property
    def shown_gain_pct(self) -> float | None:
        """What a candidate scored before it failed is no gain to show."""
        return None if self.verdict in (Verdict.UNMEASURED, Verdict.SKIPPED) else self.gain_pct

    @property
    def never_shown_to_matter(self) -> bool:
        return self.verdict is Verdict.KEPT and self.shown_to_matter is False

    @property
    def effect_unseen(self) -> bool:
        return self.took_effect is not None and self.took_effect.answer is not Answer.YES

    @property
    def refused_winner(self) -> bool:
        return self.verdict is Verdict.REFUSED and (self.gain_pct or 0) > 0


def candidate_rows(
    ledger: SessionLedger, launches: Mapping[str, Launch], metric: str = "", keep_pct: float = 0
) -> list[CandidateRow]:
    """With the metric that the session scores, its best leads are resampled too."""
    verdicts, checks, concluded = ledger.all(CandidateVerdict).values(), ledger.all(PatchCheck), ledger.get(Headline)
    leads = sorted((v for v in verdicts if v.verdict is Verdict.UNCONFIRMED), key=lambda v: -(v.gain_pct or 0))
    sampled = {lead.key: _request_sampling(ledger, lead, launches, metric) for lead in leads[:MOST_LEADS] if metric}
    rows, patches = [], ledger.all(Patch)
    for entry in verdicts:
        candidate, verdict, reason = entry.candidate, entry.verdict, entry.reason
        if verdict is Verdict.KEPT and not concluded:
            verdict, reason = Verdict.UNCONFIRMED, f"{reason}; the session has not reached its final comparison"
        own = [launches[id] for id in entry.launches if id in launches]
        others = [each.label for each in own if each.pair is not None and candidate.name not in each.candidates]
        crashes = [each.id for each in own if candidate.name in each.candidates and _crashed(each)]
        row = CandidateRow(
            name=candidate.name,
            kind=candidate.kind,
            verdict=verdict,
            reason=reason,
            gain_pct=entry.gain_pct,
            gain_interval_pct=entry.interval_pct,
            changes_numerics=candidate.changes_numerics,
            launches=entry.launches,
            overlaps_measured=checks[candidate.name].overlap if candidate.name in checks else None,
            change=_described(candidate.change),
            origin=candidate.origin,
            took_effect=_took_effect(candidate, launches.values()) if verdict is Verdict.KEPT else None,
            request_sampling=sampled.get(candidate.name),
            paired_with=others[0] if others and entry.interval_pct else None,
            shown_to_matter=entry.shown_to_matter,
            superseded=verdict is Verdict.NOT_BETTER and not entry.retires and (entry.gain_pct or 0) > keep_pct,
            crashed=crashes[-1] if crashes and verdict is Verdict.UNMEASURED else None,
            commit=patches[candidate.name].commit if candidate.name in patches else None,
            loss_pct=_loss_pct(candidate, launches.values()) if candidate.change.model else None,
        )
        rows.append(row)
    return rows


def ranked(rows: Iterable[CandidateRow]) -> list[CandidateRow]:
    """The kept, the leads, the refused winners, and then the rest by verdict. Within each, the largest gain first."""
    return sorted(rows, key=lambda row: (1.5 if row.refused_winner else _RANKS[row.verdict], -(row.gain_pct or 0)))


def _described(change: Change) -> str:
    """On one line: a program that is written out in its recipe is left out."""
    recipe = tuple("<a script>" if "\n" in word else word for word in change.prepare)
    return str(change.model_copy(update={"prepare": recipe}))


def _crashed(launch: Launch) -> bool:
    """A server that ran well without the change taking effect was stopped by us."""
    return launch.cause is Cause.SERVER and launch.started and "did not take effect" not in (launch.failure or "")


def _loss_pct(candidate: Candidate, launches: Iterable[Launch]) -> float | None:
    return next(
        (each.accuracy.loss_pct for each in launches if each.accuracy and candidate.name in each.candidates), None
    )


def _took_effect(candidate: Candidate, launches: Iterable[Launch]) -> Effect:
    """Where a launch speaks only for its whole stack, the one with the least company is asked."""
    own = [each for each in launches if each.finished and candidate.name in each.candidates]
    own.sort(key=lambda each: len(each.candidates))
    if candidate.change.patch:
        # A proof is of the last patch in the stack.
        proof = next((each.proof for each in own if each.proof and each.candidates[-1] == candidate.name), None)
        answer = Answer.YES if proof and proof.ran else Answer.UNKNOWN
        return Effect(answer=answer, reason=proof.detail if proof else "no launch was watched for its files")
    change = candidate.change
    read_back = change.args or change.remove_args or change.layout or change.table
    effects = [each.own_effects[candidate.name] for each in own if candidate.name in each.own_effects]
    if change.layout or change.table or not effects:
        effects = [each.effect for each in own if each.effect and read_back]
    return effects[0] if effects else Effect(answer=Answer.UNKNOWN, reason="only flags are read back from a server")


def _request_sampling(
    ledger: SessionLedger, lead: CandidateVerdict, launches: Mapping[str, Launch], metric: str
) -> RequestSampling | None:
    from servetune.evidence import compare_requests

    name = lead.candidate.name
    own = [each for id in lead.launches if (each := launches.get(id)) and each.scored and name in each.candidates]
    if len(own) != 1 or own[0].short:
        return None
    new, without = own[0], tuple(other for other in own[0].candidates if other != name)
    others = [each for each in launches.values() if each.candidates == without and each.scored and not each.refusal]
    others = [each for each in others if not each.short]
    old = min(others, key=lambda each: (each.seed != new.seed, abs(each.started_at - new.started_at)), default=None)
    if not (old and (after := ledger.get(Requests, new.id)) and (before := ledger.get(Requests, old.id))):
        return None
    comparison = compare_requests(after.rounds[-1], before.rounds[-1])
    change = next((change for change in comparison.changes if change.metric == metric), None)
    if not (change and change.interval_pct):
        return None
    return RequestSampling(
        launch=new.id,
        against=old.id,
        gain_pct=change.change_pct,
        interval_pct=change.interval_pct,
        covers=comparison.covers,
    )
