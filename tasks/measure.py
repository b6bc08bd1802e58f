"""The measuring task. Its cached result only points into the ledger."""

from prefect import task
from prefect.client.schemas.objects import State
from prefect.states import Failed

from servetune.hosts import Host
from servetune.launch.launcher import Launcher
from servetune.ledger.entries import Launch
from servetune.planning import Order


def measure(launcher: Launcher, order: Order, host: Host, *, name: str, stack_version: int) -> Launch:
    """Launches an order, unless this session has already finished a launch with the same key."""
    key = launcher.key(order)
    earlier = launcher.recorded(key)
    finished = earlier if earlier and earlier.finished else None

    # A closure, since Prefect would walk and copy arguments. It has no retries: the bench decides what is run again.
    @task(
        name="measure",
        task_run_name=name,
        tags=["launch"],
        cache_key_fn=lambda _context, _parameters: f"measure-v1-{key}",
        refresh_cache=finished is None,  # a pointer to nothing is a miss
        persist_result=True,
        result_serializer="json",
        result_storage=launcher.session.workspace.make("cache"),
    )
    def launch() -> str | State:
        record = finished or launcher.launch(order, host, stack_version)
        return record.id if record.finished else Failed(message=record.failure)

    state = launch(return_state=True)
    latest = launcher.recorded(key)
    if latest is None or latest is earlier is not finished or latest.seconds is None:
        state.result()  # no launch was written down, so the task raised
    assert latest is not None
    return latest
