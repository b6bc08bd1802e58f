"""The candidates of a session: which are still in the running, and which can run together."""

from collections.abc import Iterable

import numpy as np

from servetune.planning.bench import Bench
from servetune.planning.model import Rows
from servetune.variants import Candidate, Kind, Stack
from servetune.verdicts import Ruling, Verdict


class Field:
    def __init__(self, bench: Bench) -> None:
        self.stack: Stack = ()
        """What has been kept."""
        self.candidates: list[Candidate] = []
        """All that were entered and not forgotten."""
        self.open: list[Candidate] = []
        self.barred: list[Stack] = []
        """Combinations that failed their confirmation by a crash or a gate."""
        self.crowded = False
        """Whether there are too many levers to give each a launch of its own."""
        self.rulings: dict[str, Ruling] = {}
        self.rivals: Rows = np.zeros((0, 0), dtype=bool)
        self._bench = bench
        self._names: dict[str, str] = {}
        self.entered: set[str] = set()

    def twin(self, candidate: Candidate) -> str | None:
        """What would run the very same configuration."""
        identity = self._bench.identity
        if name := self._names.get(identity((candidate,))):
            return name
        if identity((*self.stack, candidate)) == identity(self.stack):
            return "the stack kept so far" if self.stack else "the baseline"
        return "the baseline" if identity((candidate,)) == identity(()) else None

    def enter(self, candidate: Candidate) -> None:
        self.rivals = np.pad(self.rivals, (0, 1))
        self.rivals[-1, :-1] = self.rivals[:-1, -1] = [self._exclude(other, candidate) for other in self.candidates]
        self._names[self._bench.identity((candidate,))] = candidate.name
        self.entered.add(candidate.name)
        self.candidates.append(candidate)
        self.open.append(candidate)

    def forget_closed(self) -> None:
        """Leaves only the kept stack, so that the model's size does not grow with all that was ever tried."""
        kept = [column for column, candidate in enumerate(self.candidates) if candidate in self.stack]
        self.candidates, self.rivals = [self.candidates[column] for column in kept], self.rivals[np.ix_(kept, kept)]
        self.barred = []

    def stacked(self, additions: Iterable[Candidate]) -> Stack:
        """The kept stack with these on top, each in place of its rivals."""
        stack = self.stack
        for candidate in additions:
            rivals = {self.candidates[i].name for i in np.flatnonzero(self.rivals[self.candidates.index(candidate)])}
            stack = (*(member for member in stack if member.name not in rivals), candidate)
        return stack

    def rule(self, ruling: Ruling) -> None:
        """A provisional ruling, or one on a candidate that is not open."""
        if self.rulings.get(ruling.candidate.name) != ruling:
            self.rulings[ruling.candidate.name] = ruling
            self._bench.rule(ruling)

    def close(self, ruling: Ruling) -> None:
        self.open.remove(ruling.candidate)
        self.rule(ruling)

    def overturn(self, kept: Candidate, verdict: Verdict, reason: str) -> None:
        self.rule(self.rulings[kept.name].model_copy(update={"verdict": verdict, "reason": reason}))

    def _exclude(self, a: Candidate, b: Candidate) -> bool:
        """Two values of one axis, or two variants of which one overrides or contains the other."""
        if a.kind is not Kind.VARIANT or b.kind is not Kind.VARIANT:
            return False
        if a.axis and a.axis == b.axis:
            return True
        identity = self._bench.identity
        both = identity((a, b))
        return both != identity((b, a)) or both in (identity((a,)), identity((b,)))
