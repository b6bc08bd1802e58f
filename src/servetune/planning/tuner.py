"""A session's decisions, phase by phase."""

import math
import statistics
from collections.abc import Mapping, Sequence

from servetune.planning.bench import Bench, Role, Standing
from servetune.planning.comparison import Comparison, Outcome
from servetune.planning.lab import Lab
from servetune.planning.shares import MARGIN, held_back
from servetune.spec.budget import Budget
from servetune.variants import Candidate, Kind, Stack
from servetune.verdicts import Headline, Ruling, Verdict
from servetune.verdicts.estimates import FEWEST_PAIRS, detectable, log_ratio, percent


class Tuner:
    """Call `baseline`, then `explore` and `try_each` as there is work, then `conclude`.

    `expected` says how many patches and kernel attempts will come, so that earlier phases leave them their share.
    `set_aside` launches are left for after the conclusion, such as a sweep's.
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
        self.stack: Stack = ()
        self._lab = Lab(bench, budget, seed)
        self._guarded = objective == "interactivity"
        self._expected = expected or {}
        self._set_aside = set_aside
        self._seen: dict[str, str] = {}
        self._proof: Outcome | None = None
        self._comparisons = 0

    def baseline(self) -> None:
        lab = self._lab
        lab.screen([()], Role.BASELINE)
        if repeats := min(2, lab.left // 4):
            lab.screen([()] * repeats, Role.BASELINE)
        if len(scores := self._scores(())) > 1:
            noise, pairs = statistics.stdev(scores), min(8, lab.left // 4)
            smallest = percent(detectable(noise, pairs)) if pairs >= FEWEST_PAIRS else None
            lab.bench.note(Standing(noise_pct=100 * noise, detectable_pct=smallest))

    def explore(self, candidates: Sequence[Candidate]) -> list[Ruling]:
        """Finds the best stack of these variants. Returns the ruling that stands on each."""
        return self.try_each(candidates)

    def try_each(self, candidates: Sequence[Candidate]) -> list[Ruling]:
        """Tries each in turn on the stack as it then is. Returns the ruling that stands on each."""
        if not candidates:
            return []
        reserve = self._set_aside + held_back(self._lab.left, candidates[0].kind, self._expected)
        rulings = []
        for candidate in candidates:
            rulings.append(self._try(candidate, reserve + (8 if self.stack else 0)))
            self._lab.bench.rule(rulings[-1])
        return rulings

    def minutes_to_write(self) -> float | None:
        """How long an agent may work, if its patch is still to be measured. None: no deadline. 0: do not start it."""
        purse, spare = self._lab.purse, self._lab.left - self._set_aside - 15
        if spare < 0:
            return 0
        return None if purse.minutes_left is None else spare * (purse.launch_minutes or 0) * MARGIN / purse.hosts

    def conclude(self) -> Headline:
        """Compares the final stack with the baseline, unless the session's only confirmation has done just that."""
        if not self.stack:
            return Headline(reason="the defaults stand")
        final = self._proof or self._compare(self.stack, (), Role.FINAL, 0)
        if final.verdict is Verdict.KEPT and final.gain_pct is not None:
            return Headline(
                stack=self.stack,
                gain_pct=final.gain_pct,
                interval_pct=final.interval_pct,
                launches=final.launches,
                reason=final.reason,
            )
        reason = f"the final comparison failed: {final.reason}"
        overturned = tuple(Ruling(candidate=c, verdict=Verdict.INCONCLUSIVE, reason=reason) for c in self.stack)
        for ruling in overturned:
            self._lab.bench.rule(ruling)
        self.stack = ()
        return Headline(reason=reason, launches=final.launches, overturned=overturned)

    def _scores(self, stack: Stack) -> list[float]:
        return [math.log(each.score) for each in self._lab.launches if each.order.stack == stack and each.score]

    def _compare(self, new: Stack, old: Stack, role: Role, reserve: int) -> Outcome:
        self._comparisons += 1
        planned = max(FEWEST_PAIRS, min(8, (self._lab.left - reserve) // 2))
        return Comparison(self._lab, new, old, role, planned, reserve, self._guarded).run()

    def _try(self, candidate: Candidate, reserve: int) -> Ruling:
        lab, stack = self._lab, (*self.stack, candidate)
        self._seen.setdefault(lab.bench.identity(self.stack), "the stack that it would be tried on")
        twin = self._seen.setdefault(lab.bench.identity(stack), candidate.name)
        if twin != candidate.name or lab.left <= reserve:
            reason = f"the same as {twin}" if twin != candidate.name else "the budget has no launch left for it"
            return Ruling(candidate=candidate, verdict=Verdict.SKIPPED, reason=reason)
        (launch,) = lab.screen([stack], Role.SCREEN)
        if launch.fault or not launch.score:
            verdict = Verdict.REFUSED if launch.sample.refusal else Verdict.UNMEASURED
            return Ruling(candidate=candidate, verdict=verdict, reason=launch.fault or "the deadline cut its launch")
        gain = math.log(launch.score) - statistics.fmean(self._scores(self.stack))
        if gain < log_ratio(lab.budget.keep_pct):
            reason = f"{percent(gain):+.1f}% in one launch"
            return Ruling(candidate=candidate, verdict=Verdict.INCONCLUSIVE, reason=reason, gain_pct=percent(gain))
        outcome = self._compare(stack, self.stack, Role.CONFIRM, reserve)
        if outcome.verdict is Verdict.KEPT:
            self.stack, self._proof = stack, outcome if self._comparisons == 1 else None
        return Ruling(
            candidate=candidate,
            verdict=outcome.verdict,
            reason=outcome.reason,
            gain_pct=outcome.gain_pct,
            interval_pct=outcome.interval_pct,
            launches=outcome.launches,
            retires=outcome.verdict is Verdict.NOT_BETTER,
        )
