"""A session's decisions: screen, race, confirm on fresh pairs, stack, and compare the result with the baseline."""

from collections.abc import Mapping, Sequence

from servetune.planning import findings
from servetune.planning.bench import Bench, Role, Standing
from servetune.planning.comparison import GUARD_PCT, GUARDED, Comparison, Outcome
from servetune.planning.field import Field
from servetune.planning.lab import Lab, Launch
from servetune.planning.memory import Memory, Recall
from servetune.planning.queue import Inbox, Queue
from servetune.planning.search import Search
from servetune.planning.shares import PROOF_LAUNCHES, held_back
from servetune.spec.budget import Budget
from servetune.variants import Candidate, Kind, Stack
from servetune.verdicts import Headline, Ruling, Verdict
from servetune.verdicts.estimates import FEWEST_PAIRS, MOST_PAIRS, detectable, log_ratio, percent

ONE_COMPARISON = 2 * FEWEST_PAIRS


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
        memory: Memory | None = None,
    ) -> None:
        self._lab = Lab(bench, budget, seed)
        self._field = Field(bench)
        self._recall = Recall(memory, bench.identity, budget.keep_pct)
        self._queue = Queue(self._lab, self._field, self._recall)
        self._guarded = objective == "interactivity"
        self._expected = expected or {}
        self._set_aside = set_aside
        self._inbox: Inbox | None = None
        self._held = 0
        """Launches that belong to later phases."""
        self._confirmations: list[Outcome] = []
        self._search = Search(self._lab, self._field)

    @property
    def stack(self) -> Stack:
        """What has been kept so far."""
        return self._field.stack

    def baseline(self) -> None:
        """Launches the baseline, and twice more for the noise if the budget allows."""
        self._screen([()], Role.BASELINE)
        if repeats := min(2, self._lab.left // 6):
            self._screen([()] * repeats, Role.BASELINE)

    def explore(self, candidates: Sequence[Candidate], inbox: Inbox | None = None) -> list[Ruling]:
        """Finds the best stack of these variants and of those proposed meanwhile. Returns the rulings on these."""
        self._begin(Kind.VARIANT)
        earlier, ordered = self._recall.plan(candidates)
        self._enter(self._queue.narrow(ordered)[0], earlier)
        self._inbox = inbox
        self._cycles(leave=0)
        self._listen(closing=True)
        self._inbox = None
        return [self._field.rulings[candidate.name] for candidate in candidates]

    def try_each(self, candidates: Sequence[Candidate]) -> list[Ruling]:
        """Tries each in turn on the stack as it then is. Returns the rulings on them."""
        for done, candidate in enumerate(candidates):
            if not done:
                self._begin(candidate.kind)
            self._enter(self._queue.narrow([candidate])[0])
            self._cycles(leave=min(len(candidates) - done - 1, self._spare // 2))
        return [self._field.rulings[candidate.name] for candidate in candidates]

    def minutes_to_write(self) -> float | None:
        """How long an agent may work, if its patch is still to be measured. None: no deadline. 0: do not start it."""
        self._begin(Kind.KERNEL)
        if self._spare < 1 or self._on_target:
            return 0
        to_measure = min(PROOF_LAUNCHES, (self._spare + 1) // 2)
        return None if self._lab.purse.minutes_left is None else self._lab.minutes(self._spare - to_measure)

    def conclude(self) -> Headline:
        """Compares the final stack with the baseline, unless the session's first confirmation has done just that."""
        if not self.stack:
            return Headline(reason="the defaults stand", scores=self._scores(()))
        self._lab.read_purse()
        final = self._proof or self._compare(self.stack, (), Role.FINAL, reserve=0)
        if final.verdict is Verdict.KEPT and final.estimate:
            return Headline(
                stack=self.stack,
                gain_pct=final.estimate.gain_pct,
                interval_pct=final.interval_pct,
                launches=final.launches,
                reason=final.reason,
                scores=self._scores(self.stack),
            )
        reason = f"the final comparison failed: {final.reason}"
        change = {"verdict": Verdict.INCONCLUSIVE, "reason": reason}
        overturned = tuple(self._field.rulings[member.name].model_copy(update=change) for member in self.stack)
        for ruling in overturned:
            self._field.rule(ruling)
        self._field.stack = ()
        self._update()
        return Headline(reason=reason, launches=final.launches, overturned=overturned, scores=self._scores(()))

    def _begin(self, phase: Kind) -> None:
        self._lab.read_purse()
        set_aside = min(self._set_aside, self._lab.left // 2)
        self._held = set_aside + held_back(self._lab.left - set_aside, phase, self._expected)

    def _enter(self, candidates: list[Candidate], earlier: Stack = ()) -> None:
        """Queues each for a launch of its own, but leaves levers to be varied together where that is too dear."""
        if self._on_target:
            return self._queue.skip(candidates, self._target_met)
        levers = [c for c in candidates if c.axis] if 2 * len(candidates) > max(self._spare, 6) else []
        named = [c for c in candidates if c not in levers]
        room = self._room if self._room >= min(len(named), 4) else self._spare
        self._queue.add(named[:room])
        self._queue.skip(named[room:], self._lab.too_dear(1, 0))
        for lever in levers:
            self._field.enter(lever)
        if (first := tuple(c for c in earlier if c in self._field.open)) and (first,) != tuple(self._queue.waiting[:1]):
            self._queue.waiting.insert(0, first)
        return self._update()

    def _cycles(self, leave: int) -> None:
        """Searches and confirms, again on each new stack while gains remain. `leave` launches are not to be used."""
        unpaid = "the next launches were not worth their price"
        while (self._field.open or self._listen(idle=True)) and not self._on_target:
            self._race(leave)
            if not (step := self._guard(self._search.step)):
                if self._listen(idle=True):
                    continue
                break
            final = self._final_price(step) if self._confirmations else 0
            if (free := self._lab.left - self._held - leave - final) < ONE_COMPARISON:
                unpaid = f"confirming it on fresh pairs {self._lab.too_dear(ONE_COMPARISON + final, free + final)[3:]}"
                break
            verdict = self._confirm(step, self._held + leave + final)
            if verdict in (Verdict.INCONCLUSIVE, Verdict.NOT_BETTER) and not self._queue.waiting:
                break
        self._queue.waiting.clear()
        unpaid = self._target_met if self._on_target else unpaid
        for ruling in [findings.screened(self._search, candidate, unpaid) for candidate in self._field.open]:
            self._field.close(ruling)

    def _race(self, leave: int) -> None:
        """Launches what waits, then whatever best settles the choice, for as long as pairs can still be paid for."""
        most_for_pairs = max(ONE_COMPARISON, (self._spare - leave) // 2)
        raced = 0
        while not self._target_in_sight():
            self._listen()
            hosts, search = self._lab.purse.hosts, self._search
            if self._queue.waiting:
                stacks = self._queue.take(min(self._spare, 1 if hosts == 1 else 2 * hosts))
            else:
                for_pairs = min(most_for_pairs, 2 * search.pairs_needed(self._field.stacked(search.step), self.stack))
                final = self._final_price(search.step) if self._confirmations else 0
                free = self._lab.left - self._held - leave - final - (for_pairs if search.step else ONE_COMPARISON)
                count = min(hosts, free, 2 * len(self._field.open) + 2 - raced)
                alone = [self._field.stacked([suspect]) for suspect in search.suspects()]
                stacks = alone[: max(0, count)] or search.next_stacks(count)
                raced += len(stacks)
            if not stacks:
                return
            tried = {member.name for launch in self._lab.launches for member in launch.order.stack}
            self._screen(stacks, Role.RACE if all(m.name in tried for s in stacks for m in s) else Role.SCREEN)

    def _screen(self, stacks: Sequence[Stack], role: Role) -> None:
        launches = self._lab.screen(stacks, role)
        self._search = Search(self._lab, self._field)
        convicted = [self._convict(launch) for launch in launches if launch.fault]
        self._update(refit=any(convicted))
        for candidate in self._field.open:
            if any(launch.holds(candidate) for launch in launches):
                self._field.rule(findings.screened(self._search, candidate, "it has had no fresh pairs yet"))

    def _convict(self, launch: Launch) -> bool:
        """A candidate that fails with no other beside it is never launched again."""
        additions = [member for member in launch.order.stack if member not in self.stack]
        if alone := len(additions) == 1 and additions[0] in self._field.open:
            self._field.close(findings.faulted(self._search, additions[0], launch))
        return alone

    def _guard(self, step: Stack) -> Stack:
        """The step without those that plainly buy interactivity with throughput or with the slowest requests."""
        for name in GUARDED if self._guarded and step else ():
            loss, culprit = self._search.loss(step, GUARDED[name])
            if loss.high < log_ratio(-GUARD_PCT):
                self._field.close(findings.lopsided(self._search, culprit, name))
                self._update()
                return self._guard(self._search.step)
        return step

    def _confirm(self, step: Stack, reserve: int) -> Verdict:
        field, new = self._field, self._field.stacked(step)
        outcome = self._compare(new, self.stack, Role.CONFIRM, reserve)
        if outcome.estimate:
            self._confirmations.append(outcome)
        search = Search(self._lab, field)
        if len(step) > 1 and outcome.lost:
            field.close(findings.lopsided(search, search.loss(step, GUARDED[outcome.lost])[1], outcome.lost))
        elif len(step) > 1 and outcome.fault:
            field.barred.append(step)
        else:
            for ruling in findings.compared(search, step, outcome):
                field.close(ruling)
        if outcome.verdict is Verdict.KEPT:
            for member in (member for member in self.stack if member not in new):
                reason = f"it was kept, until {findings.names(step)} did better in its place"
                field.rule(
                    field.rulings[member.name].model_copy(update={"verdict": Verdict.NOT_BETTER, "reason": reason})
                )
            field.stack = new
        self._update()
        return outcome.verdict

    def _compare(self, new: Stack, old: Stack, role: Role, reserve: int) -> Outcome:
        wanted = min(MOST_PAIRS, 2 * self._search.pairs_needed(new, old))
        planned = max(FEWEST_PAIRS, min(wanted, (self._lab.left - reserve) // 2))
        comparison = Comparison(self._lab, new, old, role, planned, reserve, self._guarded)
        return comparison.run(between=lambda: self._listen(closing=True))

    def _listen(self, *, idle: bool = False, closing: bool = False) -> bool:
        """Answers the proposals that have come, and says whether any candidate was admitted."""
        admitted = False
        while self._inbox and not admitted and (proposals := self._inbox.take(idle)):
            self._lab.read_purse()
            for proposal in proposals:
                admission = self._queue.admit(proposal, None if closing or self._on_target else self._room)
                self._inbox.answer(proposal, admission)
                admitted |= bool(admission.admitted)
            if not idle or not self._room:
                break
        if admitted:
            self._update()
        return admitted

    def _update(self, refit: bool = True) -> None:
        if refit:
            self._search = Search(self._lab, self._field)
        model, best = self._search.model, self._field.stacked(self._search.step)
        known = model.freedom >= findings.KNOWN_NOISE
        pairs = min(MOST_PAIRS, (self._lab.left + len(self._lab.launches)) // 4)
        standing = Standing(
            noise_pct=100 * model.noise if known else None,
            detectable_pct=percent(detectable(model.noise, pairs)) if known and pairs >= FEWEST_PAIRS else None,
            stack=self.stack,
            best=best,
            best_gain_pct=self._search.gain(best, ()).gain_pct if best else None,
        )
        self._lab.bench.note(standing)

    @property
    def _proof(self) -> Outcome | None:
        """Only the session's first confirmation can be its headline, so two chances of a false claim never add up."""
        kept = [outcome for outcome in self._confirmations if outcome.verdict is Verdict.KEPT]
        return kept[0] if len(kept) == 1 and kept[0] is self._confirmations[0] else None

    def _final_price(self, step: Stack = ()) -> int:
        return 2 * min(10, self._search.pairs_needed(self._field.stacked(step), ()))

    @property
    def _spare(self) -> int:
        """The launches that this phase may use."""
        final = self._final_price() if self.stack and not self._proof else 0
        return max(0, self._lab.left - self._held - final)

    @property
    def _room(self) -> int:
        """Those of them that screening may use, so that a winner can be confirmed."""
        return max(0, self._spare - ONE_COMPARISON)

    @property
    def _on_target(self) -> bool:
        target = self._lab.budget.target_pct
        gains = [each.estimate.mean for each in self._confirmations if each.estimate and each.verdict is Verdict.KEPT]
        return target is not None and sum(gains) >= log_ratio(target)

    @property
    def _target_met(self) -> str:
        return f"the target of {self._lab.budget.target_pct:g}% was met"

    def _target_in_sight(self) -> bool:
        target, step = self._lab.budget.target_pct, self._search.step
        return bool(target and step and self._search.gain(self._field.stacked(step), ()).low >= log_ratio(target))

    def _scores(self, stack: Stack) -> tuple[float, ...]:
        return tuple(launch.score for launch in self._lab.launches if launch.order.stack == stack and launch.score)
