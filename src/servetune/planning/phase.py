"""One phase's cycles: screen, race, confirm, and again on the new stack, within the phase's share of the budget."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from servetune.planning import findings
from servetune.planning.bench import Role
from servetune.planning.contest import Contest
from servetune.planning.queue import Inbox, Queue
from servetune.variants import Candidate, Stack
from servetune.verdicts import Verdict
from servetune.verdicts.estimates import FEWEST_PAIRS

FEW = 4
"""So many candidates are each launched alone, even if that leaves nothing for pairs."""
WAVE = 64
"""The most candidates that are in the running at once. Others follow, on what has been kept by then."""
FINAL_PAIRS = 10
"""The most pairs that are held for the final comparison."""


@dataclass
class Phase:
    contest: Contest
    queue: Queue
    held: int
    """Launches that belong to later work."""
    inbox: Inbox | None = None

    @property
    def spare(self) -> int:
        """The launches that this phase may use."""
        owed = self._final_price(()) if self.contest.field.stack and not self.contest.proof else 0
        return max(0, self.contest.lab.left - self.held - owed)

    def run(self, candidates: Sequence[Candidate], first: Stack = (), leave: int = 0) -> None:
        """Rules on every candidate. `first` is launched before all else; `leave` launches are left to the next ones."""
        new = self.queue.narrow(candidates)[0]
        if len(new) > WAVE:
            new = _coarse_to_fine(new, first)
        self._wave(new[:WAVE], first, leave)
        for start in range(WAVE, len(new), WAVE):
            if self._room < FEW:
                self.queue.skip(new[start:], self.contest.lab.too_dear("it", 1, 0))
                return
            self.contest.field.forget_closed()
            self._wave(new[start : start + WAVE], (), leave)

    def _wave(self, candidates: list[Candidate], first: Stack, leave: int) -> None:
        contest = self.contest
        self._enter(candidates, first)
        unpaid = self._cycles(leave)
        self._listen(closing=True)
        self.queue.waiting.clear()
        for ruling in [findings.screened(contest.search, candidate, unpaid) for candidate in contest.field.open]:
            contest.field.close(ruling)

    def _enter(self, candidates: list[Candidate], first: Stack) -> None:
        """Queues each for a launch of its own, but where that would take half the phase, levers are varied together."""
        contest, field = self.contest, self.contest.field
        if contest.on_target:
            self.queue.skip(candidates, self._target_met)
            return
        crowded = len(candidates) > max(FEW, self.spare // 2)
        levers = [candidate for candidate in candidates if crowded and candidate.axis]
        alone = [candidate for candidate in candidates if candidate not in levers]
        room = self._room if self._room >= min(len(alone), FEW) else self.spare
        self.queue.add(alone[:room])
        self.queue.skip(alone[room:], contest.lab.too_dear("it", 1, 0))
        for lever in levers:
            field.enter(lever)
        field.crowded = bool(levers)
        first = tuple(candidate for candidate in first if candidate in field.open)
        if first and first not in self.queue.waiting[:1]:
            self.queue.waiting.insert(0, first)
        contest.review()

    def _cycles(self, leave: int) -> str:
        """Returns why whatever is still open got no further."""
        contest = self.contest
        while not contest.on_target:
            self._race(leave)
            if step := contest.guarded_step():
                if (free := self._for_pairs(step) - leave) < self._least:
                    final = self.contest.lab.left - self.held - self._for_pairs(step)
                    return contest.lab.too_dear("confirming it on fresh pairs", self._least + final, free + final)
                verdict = contest.confirm(step, free, between=lambda: self._listen(closing=True))
                if verdict not in (Verdict.INCONCLUSIVE, Verdict.NOT_BETTER):
                    continue
            if not (self.queue.waiting and self.spare) and not self._listen(idle=True):
                return "likelier candidates had the budget" if self._room else contest.lab.too_dear("it", 1, 0)
        return self._target_met

    def _race(self, leave: int) -> None:
        """Launches what waits, then whatever best settles the choice, for as long as pairs can still be paid for."""
        contest, field = self.contest, self.contest.field
        most_for_pairs = max(self._least, (self.spare - leave) * 3 // 5)
        raced = 0
        while not contest.target_in_sight:
            self._listen()
            hosts, search = contest.lab.purse.hosts, contest.search
            if self.queue.waiting:
                stacks = self.queue.take(min(self.spare, 1 if hosts == 1 else 2 * hosts))
            else:
                pairs = search.pairs_needed(field.stacked(search.step), field.stack) if search.step else FEWEST_PAIRS
                free = self._for_pairs(search.step) - leave - min(most_for_pairs, contest.lab.price(pairs))
                most_raced = len(field.open) * (2 if field.crowded else 1) + 2
                stacks = search.next_stacks(min(hosts, free, most_raced - raced))
                raced += len(stacks)
            if not stacks:
                return
            tried = {member.name for launch in contest.lab.launches for member in launch.order.stack}
            known = all(member.name in tried for stack in stacks for member in stack)
            contest.screen(stacks, Role.RACE if known else Role.SCREEN)

    def _listen(self, *, idle: bool = False, closing: bool = False) -> bool:
        """Answers the proposals that have come, and says whether any candidate was admitted."""
        admitted = False
        while self.inbox and (proposals := self.inbox.take(idle and self._room > 0)):
            self.contest.lab.read_purse()
            for proposal in proposals:
                admission = self.queue.admit(proposal, None if closing else self._room)
                self.inbox.answer(proposal, admission)
                admitted |= bool(admission.admitted)
            if admitted or not idle or not self._room:
                break
        if admitted:
            self.contest.review()
        return admitted

    @property
    def _room(self) -> int:
        """The launches that first looks may use, so that a winner can still be confirmed."""
        return max(0, self.spare - self._least)

    @property
    def _least(self) -> int:
        """The price of the shortest comparison."""
        return self.contest.lab.price(FEWEST_PAIRS)

    def _for_pairs(self, step: Stack) -> int:
        """The launches that confirming a step may use, so that the final comparison is paid for if it is kept."""
        return self.contest.lab.left - self.held - (self._final_price(step) if self.contest.confirmations else 0)

    def _final_price(self, step: Stack) -> int:
        contest = self.contest
        return contest.lab.price(min(FINAL_PAIRS, contest.search.pairs_needed(contest.field.stacked(step), ())))

    @property
    def _target_met(self) -> str:
        return f"the target of {self.contest.lab.budget.target_pct:g}% was met"


def _coarse_to_fine(candidates: list[Candidate], first: Stack) -> list[Candidate]:
    """Named variants as given, then values from all axes in turn, each axis halving the gaps between its values."""
    places: Counter[str | None] = Counter()

    def turn(candidate: Candidate) -> int:
        places[candidate.axis] += 1
        return places[candidate.axis] if candidate.axis else 0

    axes: dict[str | None, list[Candidate]] = {}
    for candidate in candidates:
        axes.setdefault(candidate.axis, []).append(candidate)
    spread = [
        values[index]
        for axis, values in axes.items()
        for index in sorted(range(len(values)), key=lambda index: f"{index:016b}"[::-1] if axis else "")
    ]
    return sorted(sorted(spread, key=turn), key=lambda candidate: candidate not in first)
