"""The session's launches so far, and the one way to order more."""

import math
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from servetune.planning.bench import Bench, Order, Role, Sample
from servetune.planning.shares import MARGIN, affordable
from servetune.spec.budget import Budget
from servetune.variants import Candidate, Stack
from servetune.verdicts import Verdict


@dataclass(frozen=True)
class Trial:
    order: Order
    sample: Sample

    @property
    def score(self) -> float | None:
        """None unless it can stand in a ratio."""
        sample = self.sample
        usable = sample.score is not None and 0 < sample.score < float("inf")
        return sample.score if usable and not sample.failure and not sample.out_of_time else None

    @property
    def fault(self) -> str | None:
        """What stands against its stack."""
        if self.sample.out_of_time:
            return None
        return self.sample.failure or self.sample.refusal or (None if self.score else "the launch gave no score")

    @property
    def verdict(self) -> Verdict:
        """What its fault makes of a candidate."""
        return Verdict.REFUSED if self.sample.refusal and not self.sample.failure else Verdict.UNMEASURED

    def holds(self, candidate: Candidate) -> bool:
        return any(member.name == candidate.name for member in self.order.stack)


Figure = Callable[[Trial], float | None]


class Lab:
    def __init__(self, bench: Bench, budget: Budget, seed: int) -> None:
        self.bench = bench
        self.budget = budget
        self.seed = seed
        self.random = random.Random(seed)
        self.launches: list[Trial] = []
        self.purse = bench.purse()
        self._repeats: Counter[tuple[str, int]] = Counter()
        self._pairs = 0

    @property
    def left(self) -> int:
        """The launches that the session can still pay for."""
        if any(launch.sample.out_of_time for launch in self.launches):
            return 0
        return affordable(self.purse, self.budget.minutes)

    @property
    def batch(self) -> int:
        """The launches that pairs are paid for in. By the clock, one pair costs as much as one on every host."""
        return 2 if self.left == self.purse.launches_left else 2 * self.purse.hosts

    def price(self, pairs: int) -> int:
        return math.ceil(2 * pairs / self.batch) * self.batch

    def read_purse(self) -> None:
        self.purse = self.bench.purse()

    def minutes(self, launches: int) -> float:
        return launches * (self.purse.launch_minutes or 0) * MARGIN / self.purse.hosts

    def too_dear(self, what: str, needed: int, free: int) -> str:
        """Says what is needed and what is left, in the unit of the limit that binds."""
        if self.purse.minutes_left is None or self.purse.launches_left == self.left:
            return f"{what} needs {needed} launch{'es' * (needed > 1)}, and the budget has {max(0, free)} left for it"
        minutes, left = self.minutes(needed), self.minutes(max(0, free))
        return f"{what} needs {minutes:.2f} minutes, and the budget has {left:.2f} left for it"

    def screen(self, stacks: Sequence[Stack], role: Role) -> list[Trial]:
        """One launch of each stack. All screening shares its prompts, so that they add no noise."""
        groups = [[self._order(stack, self.seed, role, role.value)] for stack in stacks]
        return [launch for (launch,) in self._measure(groups)]

    def pairs(self, new: Stack, old: Stack, count: int, role: Role, group: str) -> list[tuple[Trial, Trial]]:
        """Fresh (new, old) pairs, each on prompts of its own and run in random order."""
        groups = []
        for _ in range(count):
            self._pairs += 1
            sides = self.random.sample([new, old], 2)
            groups.append([self._order(stack, self.seed + self._pairs, role, group) for stack in sides])
        return [(a, b) if a.order.stack == new else (b, a) for a, b in self._measure(groups)]

    def _order(self, stack: Stack, seed: int, role: Role, group: str) -> Order:
        key = self.bench.identity(stack), seed
        self._repeats[key] += 1
        return Order(stack=stack, seed=seed, repeat=self._repeats[key] - 1, role=role, group=group)

    def _measure(self, groups: list[list[Order]]) -> list[list[Trial]]:
        answers = zip(groups, self.bench.measure(groups), strict=True)
        done = [[Trial(*both) for both in zip(orders, samples, strict=True)] for orders, samples in answers]
        self.launches += [launch for group in done for launch in group]
        self.read_purse()
        return done
