"""The second phase: flags and environment."""

from servetune.flows.run import Run, Skip, phase


@phase
def explore(run: Run) -> None:
    """Screens variants, races the best, and keeps those that fresh pairs confirm."""
    if not run.variants:
        raise Skip("there are no variants, grid values or levers to try")
    run.bench.show_duplicates(run.tuner.explore(run.variants), on=())
