"""What a small budget proves, and what the next night makes of it."""

import pytest

from servetune.ledger.records.launches import Comparison
from servetune.session.forecast import forecast
from servetune.spec.model import Spec
from support.simulation import SERVER, SimulatedSession, World, kept, lever, patch, variant

LEVERS = [lever(f"l{n}") for n in range(12)]


def test_eight_launches_keep_a_clear_winner_of_four():
    session = SimulatedSession(World({"fast": 40, "slow": -30}, 0.01), launches=8)
    assert kept(session.tune([variant(name) for name in ("fast", "slow", "x", "y")])) == {"fast"}


def test_one_pair_never_proves_a_gain_that_a_host_could_swing_by():
    session = SimulatedSession(World({"fast": 10}, 0.001), launches=4)
    assert not session.tune([variant("fast")]).stack
    assert session.results["fast"].verdict == "unconfirmed"


def test_twenty_launches_prove_a_lever_and_a_patch():
    session = SimulatedSession(World({"l3": 30, "fix": 20}, 0.01), launches=20)
    assert kept(session.tune(LEVERS, [patch("fix")])) >= {"l3", "fix"}


@pytest.mark.parametrize("seed", range(3))
def test_a_large_gain_gets_the_last_launches_after_pairs_that_settled_nothing(seed):
    def swing(names, number):
        return {"score": 100 * (4 if "fix" in names else 1.05 if names else 1) * (0.5 if number == 5 else 1)}

    session = SimulatedSession(World(edit=swing), seed, launches=14)
    assert kept(session.tune([variant("small")], [patch("fix")])) >= {"fix"}


def test_short_rounds_screen_more_in_the_same_time_and_never_confirm():
    session = SimulatedSession(World({"l3": 8, "l7": 5}, 0.01), launch_minutes=15, start_share=0.2, minutes=15 * 14)
    assert kept(session.tune(LEVERS)) >= {"l3", "l7"}
    assert len(session.launches) > 20 and session.minutes < 15 * 14
    assert not any(launch.short for launch in session.launches if launch.pair)


def test_short_rounds_that_rank_otherwise_are_given_up():
    world = World({"l3": 8}, 0.005, short_gains={f"l{n}": 12 * (-1) ** n for n in range(12)})
    session = SimulatedSession(world, launch_minutes=15, start_share=0.2, minutes=15 * 20)
    assert "l3" in kept(session.tune(LEVERS))
    assert sum(launch.short for launch in session.launches) <= 7


@pytest.mark.parametrize("size, are_short", [(30, True), (1, False)])
def test_a_small_saving_is_taken_only_where_scores_lie_far_apart(size, are_short):
    world = World({f"l{n}": size * (-1) ** n for n in range(12)}, 0.01)
    session = SimulatedSession(world, launch_minutes=15, start_share=0.85, minutes=15 * 20)
    session.tune(LEVERS)
    assert any(launch.short for launch in session.launches) == are_short


def test_with_nothing_to_confirm_screening_goes_on_until_one_pair_is_left():
    session = SimulatedSession(World({f"l{n}": -5 for n in range(12)}, 0.005), launches=10)
    assert not session.tune(LEVERS).stack
    assert len(session.launches) >= 8


def test_more_budget_goes_to_the_lead_first():
    session = SimulatedSession(World({"fast": 10, "late": 30}, 0.005), launches=3)
    assert not session.tune([variant(name) for name in ("fast", "slow", "late")]).stack
    assert kept(session.extend(4)) == {"fast"}
    assert {launch.role for launch in session.launches[3:]} == {"confirm"}
    assert kept(session.extend(12)) == {"fast", "late"}


def test_more_budget_with_nothing_to_ask_keeps_the_headline():
    session = SimulatedSession(World({"fast": 30}, 0.005), launches=12)
    headline, launches = session.tune([variant("fast")]), len(session.launches)
    assert (session.extend(10), len(session.launches)) == (headline, launches)


def test_the_next_night_adds_its_pair_to_a_leads():
    world = World({"fast": 10}, 0.005)
    monday = SimulatedSession(world, launches=4)
    monday.tune([variant("fast")])
    tuesday = SimulatedSession(world, 1, launches=4, earlier=[monday.as_earlier("monday")])

    assert kept(tuesday.tune([variant("fast")])) == {"fast"}
    assert len(tuesday.state.get(Comparison, "1").earlier_ratios) == 1


def test_one_bad_launch_does_not_retire_a_lead_of_many():
    world = World({"fast": 13}, 0.01)
    monday = SimulatedSession(world, launches=30)
    monday.tune([variant("fast")])
    world.edit = lambda names, number: {"score": 85.0} if names and number == 2 else {}
    tuesday = SimulatedSession(world, 1, launches=20, earlier=[monday.as_earlier("monday")])

    assert kept(tuesday.tune([variant("fast")])) == {"fast"}


def test_a_kept_lever_that_was_never_shown_to_matter_is_named():
    session = SimulatedSession(World({"l3": 8, "l7": 5}, 0.02), launches=12)
    members = [session.results[name] for name in kept(session.tune(LEVERS))]
    doubtful = [each for each in members if each.shown_to_matter is False]
    assert doubtful and all("never shown to matter" in each.reason for each in doubtful)


@pytest.mark.parametrize(
    ("budget", "starts", "provable"),
    [({"minutes": 120}, 7, 7.7), ({"launches": 20}, 20, 5.6), ({"launches": 3}, 3, None)],
)
def test_the_forecast_gives_the_starts_and_the_smallest_gain(budget, starts, provable):
    found = forecast(Spec.model_validate({"server": SERVER, "budget": budget}), [])
    assert (found.starts, found.provable_pct) == (starts, provable and pytest.approx(provable, abs=0.2))


def test_a_few_minutes_are_not_called_too_few_before_a_launch_is_timed():
    found = forecast(Spec.model_validate({"server": SERVER, "budget": {"minutes": 7}}), [])
    assert found.sentence.endswith("each must take under 1.7 minutes.")


@pytest.mark.parametrize("launches", [2, 12])
def test_a_clear_loser_is_called_one_on_a_small_budget(launches):
    session = SimulatedSession(World({"slow": -30}, 0.01), launches=launches)
    session.tune([variant("slow")])
    assert (session.results["slow"].verdict, session.results["slow"].retires) == ("not_better", launches > 2)
