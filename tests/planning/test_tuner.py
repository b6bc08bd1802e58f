import pytest

from support.simulation import SimulatedBench, World, patch, variant


def test_winners_stack_and_the_headline_is_one_fresh_comparison():
    bench = SimulatedBench(World({"fast": 20, "slow": -20, "fix": 10}, noise=0.005))
    headline = bench.tune([variant("fast"), variant("slow")], [patch("fix")])
    assert [member.name for member in headline.stack] == ["fast", "fix"]
    assert headline.gain_pct == pytest.approx(32, abs=2)
    assert {bench.orders[int(launch) - 1].role for launch in headline.launches} == {"final"}
