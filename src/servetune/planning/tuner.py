"""A session's decisions, phase by phase."""

from collections.abc import Mapping, Sequence

from servetune.planning.bench import Bench, Role
from servetune.planning.contest import Contest
from servetune.planning.lab import Lab
from servetune.planning.memory import Memory, Recall
from servetune.planning.phase import Phase
from servetune.planning.queue import Inbox, Queue
from servetune.planning.shares import PROOF_LAUNCHES, held_back
from servetune.spec.budget import Budget
from servetune.variants import Candidate, Kind, Stack
from servetune.verdicts import Headline, Ruling, Verdict
from servetune.verdicts.estimates import FEWEST_PAIRS


class Tuner:
    """Call `baseline`, then `remember`, `explore` and `try_one` as there is work, then `conclude`.

    `expected` says how many patches and kernel attempts will come, so that earlier phases leave them their share.
    `set_aside` launches, up to half of those left, are left for after the conclusion, such as a sweep's.
    """

    def __init__(
        self,
        bench: Bench,
        budget: Budget,
        objective: str,
        seed: int,
        *,
        expected: Mapping[Kind, int] | None = None,
        set_aside: int = 0,
    ) -> None:
        self._lab = Lab(bench, budget, seed)
        self._contest = Contest(self._lab, guarded=objective == "interactivity")
        self._field = self._contest.field
        self._recall = Recall(None, bench.identity, budget.keep_pct)
        self._expected = expected or {}
        self._set_aside = set_aside
        self._held: dict[Kind, int] = {}
        """What each phase leaves to later ones, fixed as it begins."""

    @property
    def stack(self) -> Stack:
        """What has been kept so far."""
        return self._field.stack

    def baseline(self) -> None:
        """Launches the baseline, and up to twice more to learn the noise."""
        self._contest.screen([()], Role.BASELINE)
        if repeats := min(2, self._lab.left // self._lab.price(FEWEST_PAIRS)):
            self._contest.screen([()] * repeats, Role.BASELINE)
        self._set_aside = min(self._set_aside, self._lab.left // 2)

    def remember(self, memory: Memory) -> None:
        """Draws on earlier sessions. It follows the baseline, since only a running server may tell its build."""
        self._recall = Recall(memory, self._lab.bench.identity, self._lab.budget.keep_pct)

    def explore(self, candidates: Sequence[Candidate], inbox: Inbox | None = None) -> list[Ruling]:
        """Finds the best stack of these, of earlier sessions' and of those proposed meanwhile."""
        earlier, ordered = self._recall.plan(candidates)
        self._phase(Kind.VARIANT, inbox).run(ordered, first=earlier)
        return [self._field.rulings[candidate.name] for candidate in candidates]

    def try_one(self, candidate: Candidate, to_come: int = 0) -> Ruling:
        """Tries it on the stack as it now is, and leaves a launch for each of those to come in this phase."""
        phase = self._phase(candidate.kind)
        phase.run([candidate], leave=min(to_come, phase.spare // 2))
        return self._field.rulings[candidate.name]

    def can_spare_a_launch(self) -> bool:
        """For a profile, which decides nothing."""
        return self._phase(Kind.KERNEL).spare > 0

    def minutes_to_write(self) -> float | None:
        """How long an agent may work, if its patch is still to be measured. None: no deadline. 0: do not start it."""
        spare = self._phase(Kind.KERNEL).spare
        if not spare or self._contest.on_target:
            return 0
        if self._lab.purse.minutes_left is None:
            return None
        return self._lab.minutes(max(spare - PROOF_LAUNCHES, spare // 2))

    def conclude(self) -> Headline:
        """Compares the final stack with the baseline, unless the session's first confirmation has done just that."""
        contest, stack = self._contest, self.stack
        if not stack:
            return Headline(reason="the defaults stand", scores=self._scores())
        self._lab.read_purse()
        final = contest.proof or contest.compare(stack, (), Role.FINAL, self._lab.left, between=lambda: None)
        if final.verdict is Verdict.KEPT and final.estimate:
            return Headline(
                stack=stack,
                gain_pct=final.estimate.gain_pct,
                interval_pct=final.interval_pct,
                launches=final.launches,
                reason=final.reason,
                scores=self._scores(),
            )
        reason = f"the final comparison failed: {final.reason}"
        for member in stack:
            self._field.overturn(member, Verdict.INCONCLUSIVE, reason)
        self._field.stack = ()
        contest.review()
        return Headline(reason=reason, launches=final.launches, scores=self._scores())

    def _phase(self, kind: Kind, inbox: Inbox | None = None) -> Phase:
        self._lab.read_purse()
        later = held_back(max(0, self._lab.left - self._set_aside), kind, self._expected)
        held = self._held.setdefault(kind, self._set_aside + later)
        return Phase(self._contest, Queue(self._lab, self._field, self._recall), held, inbox)

    def _scores(self) -> tuple[float, ...]:
        sound = [each for each in self._lab.launches if each.order.stack == self.stack and not each.fault]
        return tuple(each.score for each in sound if each.score)
