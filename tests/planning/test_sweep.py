from servetune.planning import Rung, curve


def test_the_frontier_and_the_highest_load_within_limits():
    result = curve(
        [
            Rung(concurrency=8, throughput=300, interactivity=30, fault="TTFT p90 is over its limit"),
            Rung(concurrency=1, throughput=60, interactivity=60),
            Rung(concurrency=4, throughput=200, interactivity=50),
            Rung(concurrency=16, throughput=280, interactivity=15),
            Rung(concurrency=32, fault="out of memory"),
        ]
    )
    assert (result.frontier, result.highest_load) == ((1, 4, 8), 4)


def test_a_ladder_that_fails_at_its_foot_bears_no_load():
    assert curve([Rung(concurrency=1, fault="out of memory")]).highest_load is None
