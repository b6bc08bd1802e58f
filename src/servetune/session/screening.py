"""How many screening launches a cycle makes, of which stacks, and how long their rounds are."""

import math
from collections import Counter
from collections.abc import Sequence

from servetune.ledger.records.candidates import Names
from servetune.ledger.records.launches import Order, Role
from servetune.session import spending
from servetune.session.actions import Measure
from servetune.session.admission import FEW
from servetune.session.budget import FOR_PAIRS
from servetune.session.comparing import screening_seed
from servetune.session.state import State
from servetune.verdicts.estimates import USUAL_PAIRS

PRICE, PRICE_WITH_A_BUDGET = 0.0005, 0.00004
"""The gain that a launch must promise. A budget is there to be used."""
SPARE_PAIR_PER = 20
"""One more pair is held for each so many launches of a cycle."""
SAFE = 0.85
"""A step that is less likely to pass gets the last screening launch."""
SHORT_PER_CHECK, MOST_CHECKS = 7, 4
"""After so many short rounds one is whole, until so many stacks have had both scores."""
WORTH_A_CHECK = 6
"""A later check is left out unless the cycle has room for so many short launches, since few could follow it."""
FAR_APART, SMALL_SAVING = 5, 0.95
"""Where scores lie so many times further apart than a short round's noise, this share of a launch is worth it."""
LOSER, LEAST_ROUND_S = 1.3, 10
"""A screening round is cut at this multiple of the baseline's time, but no sooner than this."""


def screen(state: State, stacks: Sequence[Names], role: Role | None = None, *, by_sampler: bool = False) -> Measure:
    """One launch of each stack."""
    seed, launched = screening_seed(state), {name for launch in state.samples for name in launch.candidates}
    shared = {"kept": state.kept, "seed": seed, "by_sampler": by_sampler} | ({} if role else _round_size(state))
    shared["role"] = role or (Role.RACE if all(launched.issuperset(stack) for stack in stacks) else Role.SCREEN)
    repeats = Counter(
        state.identity(each.candidates) for each in state.samples if each.seed == seed and state.reference
    )
    orders = []
    for stack in stacks:
        orders.append(Order.model_validate({"candidates": stack, "repeat": repeats[state.identity(stack)], **shared}))
        repeats[state.identity(stack)] += 1
    return Measure([[order] for order in orders])


def room_for_promised(state: State) -> int:
    """How many first launches to make now. The first few go before the pairs, unless those are for an old lead."""
    budget, made = state.budget, sum(int(each.id) > state.cycle_start for each in state.samples)
    lead = any(state.memory.was_kept(each) for each in state.stack(state.ranking.step)) or state.extended_after
    count = _screenings(state)
    if made < FEW and not (
        lead and state.ranking.step and room_for_pairs(state, state.ranking.step) >= budget.price(1)
    ):
        count = max(count, budget.screenings(spending.spare(state), short=_is_short(state)))
    return min(count, 1 if budget.hosts == 1 else 2 * budget.hosts)


def sampled_stacks(state: State) -> list[Names]:
    """The sampler's next stacks. A joint step is launched once before its pairs if its members may clash."""
    ranking, budget, room = state.ranking, state.budget, _screenings(state)
    sampled = sum(each.by_sampler and int(each.id) > state.cycle_start for each in state.samples)
    count = min(budget.hosts, room, (4 if budget.limited else 2) * len(state.open) + 2 - sampled)
    whole = ranking.space.stacked(ranking.step)
    untried = len(ranking.step) > 1 and frozenset(whole) not in state.launched
    if untried and room == 1 and ranking.safety(ranking.space.rows([whole]))[0] < SAFE:
        return [whole]
    price = PRICE_WITH_A_BUDGET if budget.limited else PRICE
    stacks = state.inputs.sampler.next_stacks(ranking, count, state.inputs.seed, price) if count > 0 else []
    return stacks or ([whole] if untried and room else [])


def _screenings(state: State) -> int:
    """How many more screening launches fit. With no step to confirm and no later phase, one pair is held."""
    budget, short = state.budget, _is_short(state)
    count = budget.screenings(_beside_pairs(state), short=short)
    if count or state.ranking.step or spending.unreserved(state) < budget.affordable:
        return count
    return budget.screenings(room_for_pairs(state, ()) - budget.price(1), short=short)


def _beside_pairs(state: State) -> int:
    """The launches that leave the pairs that the best step is expected to need."""
    ranking, budget = state.ranking, state.budget
    needed = ranking.pairs_needed(ranking.space.stacked(ranking.step), state.kept) if ranking.step else USUAL_PAIRS
    free = room_for_pairs(state, ranking.step)
    spent = sum(budget.whole_launches(each) for each in state.samples if int(each.id) > state.cycle_start)
    # The more launches there are, the less one more teaches, and the more a spare pair is worth.
    pairs = min(needed + int(free + spent) // SPARE_PAIR_PER, max(USUAL_PAIRS, int((free + spent) * FOR_PAIRS / 2)))
    return free - budget.price(pairs)


def _is_short(state: State) -> bool:
    """Short rounds are used where they save time, with a whole one now and then to check that they rank alike."""
    budget, model, short = state.budget, state.ranking.model, state.ranking.short_rounds
    if short.mislead or short.checks < 2 or not (budget.bound_by_time and budget.short_minutes):
        return False
    due = short.checks < min(MOST_CHECKS, 2 + sum(each.short for each in state.samples) // SHORT_PER_CHECK)
    if due and budget.screenings(_beside_pairs(state), short=True) >= WORTH_A_CHECK:
        return False
    far_apart = model.spread > FAR_APART * math.sqrt(model.noise**2 + short.variance)
    return budget.short_rounds_pay or (far_apart and budget.short_minutes < SMALL_SAVING * (budget.launch_minutes or 0))


def _round_size(state: State) -> dict[str, object]:
    """Against a deadline, a round that takes far longer than the baseline's is cut."""
    short, first = _is_short(state), state.reference
    usual = first and (first.short_seconds if short else first.main_round.metrics.duration_s)
    limit = max(LEAST_ROUND_S, LOSER * usual) if usual and state.budget.bound_by_time else None
    return {"short": short, "round_seconds": limit}


def room_for_pairs(state: State, step: Names) -> int:
    return spending.for_pairs(state, step) - sum(each.leave for each in state.admissions)
