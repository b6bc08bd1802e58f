"""Launches and the rulings that follow from them. Whether they can be paid for is the phase's concern."""

from collections.abc import Callable, Sequence

from servetune.planning import findings
from servetune.planning.bench import Role, Standing
from servetune.planning.comparison import GUARD_PCT, GUARDED, Comparison, Judgement
from servetune.planning.field import Field
from servetune.planning.lab import Lab
from servetune.planning.search import Search
from servetune.variants import Stack
from servetune.verdicts import Verdict
from servetune.verdicts.estimates import FEWEST_PAIRS, MOST_PAIRS, detectable, log_ratio, percent


class Contest:
    def __init__(self, lab: Lab, guarded: bool) -> None:
        self.lab = lab
        self.field = Field(lab.bench)
        self.search = Search(lab, self.field)
        self.confirmations: list[Judgement] = []
        """Those that came to a look, and so took a chance of a false claim."""
        self._guarded = guarded
        self._kept_at = 0
        """How many launches there were when the stack last changed."""

    @property
    def proof(self) -> Judgement | None:
        """The confirmation that can be the headline. Only the first can, so that chances of error never add up.

        It no longer stands once the kept stack has failed a gate or crashed twice, as it may in later launches.
        """
        kept = [outcome.verdict is Verdict.KEPT for outcome in self.confirmations]
        if kept[:1] != [True] or sum(kept) > 1:
            return None
        faulty = [each for each in self.lab.launches[self._kept_at :] if each.fault]
        own = [each for each in faulty if each.order.stack == self.field.stack]
        return None if len(own) > 1 or any(each.sample.refusal for each in own) else self.confirmations[0]

    @property
    def on_target(self) -> bool:
        gains = [each.estimate.mean for each in self.confirmations if each.estimate and each.verdict is Verdict.KEPT]
        return self._reaches_target(sum(gains))

    @property
    def target_in_sight(self) -> bool:
        step = self.search.step
        return bool(step) and self._reaches_target(self.search.gain(self.field.stacked(step), ()).low)

    def screen(self, stacks: Sequence[Stack], role: Role) -> None:
        """A candidate that fails with no other beside it is closed. The others get provisional rulings."""
        field, launches = self.field, self.lab.screen(stacks, role)
        for launch in (launch for launch in launches if launch.fault):
            additions = [member for member in launch.order.stack if member not in field.stack]
            if len(additions) == 1 and additions[0] in field.open:
                field.close(findings.faulted(Search(self.lab, field), additions[0], launch))
        self.review()
        for candidate in field.open:
            if any(launch.holds(candidate) for launch in launches):
                field.rule(findings.screened(self.search, candidate, "it has had no fresh pairs yet"))

    def guarded_step(self) -> Stack:
        """The best step, once those that plainly pay for interactivity with a guarded figure are refused."""
        for name, figure in GUARDED.items() if self._guarded and self.search.step else ():
            change, culprit = self.search.cost(self.search.step, figure)
            if change.high < log_ratio(-GUARD_PCT):
                self.field.close(findings.lopsided(self.search, culprit, name))
                self.review()
                return self.guarded_step()
        return self.search.step

    def confirm(self, step: Stack, launches: int, between: Callable[[], object]) -> Verdict:
        """A joint step that fails a gate stays open, less its culprit or as a barred combination."""
        field, new = self.field, self.field.stacked(step)
        outcome = self.compare(new, field.stack, Role.CONFIRM, launches, between)
        if outcome.estimate:
            self.confirmations.append(outcome)
        search = Search(self.lab, field)
        if len(step) > 1 and outcome.lost:
            field.close(findings.lopsided(search, search.cost(step, GUARDED[outcome.lost])[1], outcome.lost))
        elif len(step) > 1 and outcome.fault:
            field.barred.append(step)
        else:
            for candidate in step:
                field.close(findings.compared(search, step, candidate, outcome))
        if outcome.verdict is Verdict.KEPT:
            for member in (member for member in field.stack if member not in new):
                field.overturn(member, Verdict.NOT_BETTER, f"kept until {findings.names(step)} did better in its place")
            field.stack, self._kept_at = new, len(self.lab.launches)
        self.review()
        return outcome.verdict

    def compare(self, new: Stack, old: Stack, role: Role, launches: int, between: Callable[[], object]) -> Judgement:
        """Plans twice the pairs that should do, within `launches`: an early look saves what is not needed."""
        planned = max(FEWEST_PAIRS, min(MOST_PAIRS, 2 * self.search.pairs_needed(new, old), launches // 2))
        return Comparison(self.lab, new, old, role, planned, self.lab.left - launches, self._guarded).run(between)

    def review(self) -> None:
        """Takes in what has changed, and tells the bench where the session stands."""
        self.search = search = Search(self.lab, self.field)
        best = self.field.stacked(search.step)
        noise = search.model.noise if search.model.freedom >= findings.KNOWN_NOISE else None
        pairs = min(MOST_PAIRS, (self.lab.left + len(self.lab.launches)) // 4)
        standing = Standing(
            noise_pct=noise and 100 * noise,
            detectable_pct=percent(detectable(noise, pairs)) if noise and pairs >= FEWEST_PAIRS else None,
            stack=self.field.stack,
            best_gain_pct=search.gain(best, ()).gain_pct if best else None,
        )
        self.lab.bench.note(standing)

    def _reaches_target(self, gain: float) -> bool:
        target = self.lab.budget.target_pct
        return target is not None and gain >= log_ratio(target)
