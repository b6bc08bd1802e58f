"""Candidates that wait for their first launch. Work is admitted only if it can be paid for, so none is cancelled."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

from servetune.planning.field import Field
from servetune.planning.lab import Lab
from servetune.planning.memory import Recall
from servetune.records import Record
from servetune.variants import Candidate, Kind, Stack
from servetune.verdicts import Ruling, Verdict

CLOSING = "the phase is closing; propose it again later"


class Proposal(Record):
    """A round of candidates, admitted or refused whole, or a request for time on the research lane."""

    proposer: str
    candidates: Stack = ()
    """A patch among them has been reviewed already."""
    research_minutes: float = 0


class Admission(Record):
    admitted: tuple[str, ...] = ()
    narrowed: Mapping[str, str] = {}
    """The candidates left out as duplicates or as settled, each with the reason."""
    refusal: str | None = None


class Inbox(Protocol):
    """Where proposals arrive. A replay must be given the same proposals at the same calls."""

    def take(self, idle: bool) -> Sequence[Proposal]:
        """What has come since the last call. `idle`: nothing is left to launch, so it may wait for a proposer."""

    def answer(self, proposal: Proposal, admission: Admission) -> None: ...


class Queue:
    def __init__(self, lab: Lab, field: Field, recall: Recall) -> None:
        self.waiting: list[Stack] = []
        """Each is one launch, on top of whatever is kept by then."""
        self._lab, self._field, self._recall = lab, field, recall
        self._research_ends: float | None = None
        """In minutes before the deadline."""

    def narrow(self, candidates: Iterable[Candidate]) -> tuple[list[Candidate], dict[str, str]]:
        """Those that are new, and why each of the others is not. The others are ruled skipped."""
        new: dict[str, Candidate] = {}
        narrowed, taken = {}, set(self._field.entered)
        for candidate in candidates:
            identity = self._lab.bench.identity((candidate,))
            twin = new[identity].name if identity in new else self._field.twin(candidate)
            if candidate.name in taken:
                narrowed[candidate.name] = "a candidate of this name has been proposed already"
            elif reason := f"the same configuration as {twin}" if twin else self._recall.settled(candidate):
                narrowed[candidate.name] = reason
                self.skip([candidate], reason)
            else:
                new[identity] = candidate
                taken.add(candidate.name)
        return list(new.values()), narrowed

    def skip(self, candidates: Iterable[Candidate], reason: str) -> None:
        for candidate in candidates:
            self._field.rule(Ruling(candidate=candidate, verdict=Verdict.SKIPPED, reason=reason))

    def add(self, candidates: Iterable[Candidate]) -> None:
        """A patch goes before every variant; otherwise first come, first served."""
        for candidate in candidates:
            self._field.enter(candidate)
            self.waiting.append((candidate,))
        self.waiting.sort(key=lambda stack: stack[0].kind is Kind.VARIANT)

    def take(self, count: int) -> list[Stack]:
        taken, self.waiting = self.waiting[:count], self.waiting[count:]
        return [self._field.stacked(additions) for additions in taken]

    def admit(self, proposal: Proposal, launches: int | None) -> Admission:
        """`launches`: what the phase can spend on screening, or None while it is closing."""
        new, narrowed = self.narrow(proposal.candidates)
        if launches is None:
            refusal: str | None = CLOSING
        elif len(new) > (free := max(0, launches - len(self.waiting))):
            refusal = self._lab.too_dear("it", len(new), free)
        else:
            refusal = self._book_research(proposal.research_minutes, launches)
        if refusal:
            self.skip(new, refusal)
            return Admission(narrowed=narrowed, refusal=refusal)
        self.add(new)
        return Admission(admitted=tuple(candidate.name for candidate in new), narrowed=narrowed)

    def _book_research(self, minutes: float, launches: int) -> str | None:
        """Research runs beside the launches, and waits only for other research."""
        now = self._lab.purse.minutes_left
        if not minutes or now is None:
            return None
        starts = now if self._research_ends is None else min(now, self._research_ends)
        if minutes > (free := max(0, self._lab.minutes(launches) - (now - starts))):
            return f"it needs {minutes:.1f} minutes of research, and {free:.1f} are left for that"
        self._research_ends = starts - minutes
        return None
