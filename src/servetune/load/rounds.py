"""The two things that a launch asks of this package: a warm-up, and a scored round."""

from collections.abc import Callable

from servetune.load import prompts
from servetune.load.endpoint import Endpoint
from servetune.load.metrics import Round
from servetune.spec.workload import Workload


def warm_up(endpoint: Endpoint, workload: Workload, seed: int, *, abort: Callable[[], bool] = lambda: False) -> Round:
    """Sends a few short prompts that share no prefix with any scored round."""
    return _play(endpoint, prompts.warming(workload, seed), workload, abort)


def run_round(endpoint: Endpoint, workload: Workload, seed: int, *, abort: Callable[[], bool] = lambda: False) -> Round:
    """Plays the workload once. `abort` is asked five times a second on the caller's thread, and may block or raise."""
    return _play(endpoint, prompts.scored(workload, seed), workload, abort)


def _play(
    endpoint: Endpoint, script: list[prompts.Conversation], workload: Workload, abort: Callable[[], bool]
) -> Round:
    # aiohttp is slow to import, and those who only read the records never need it.
    from servetune.load import client

    return client.play(endpoint, script, workload.concurrency, workload.round_seconds, abort)
