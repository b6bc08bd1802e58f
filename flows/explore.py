"""The second phase: flags and environment."""

from servetune.engines import too_many_devices
from servetune.flows.research import specialists
from servetune.flows.run import Run, Skip, phase
from servetune.ledger.entries import RULING
from servetune.proposals import variants_to_try
from servetune.verdicts import Ruling, Verdict


@phase
def explore(run: Run) -> None:
    """Screens variants, races the best, and keeps those that fresh pairs confirm. Specialists propose meanwhile."""
    rig, hardware, variants = run.rig, run.launcher.conditions.hardware, []
    for variant in run.labels.unique(variants_to_try(rig, run.session.hosts[0], hardware)):
        if why := too_many_devices(rig.engine, rig.config((variant,)).args, hardware):
            run.bench.rule(Ruling(candidate=variant, verdict=Verdict.SKIPPED, reason=why))
        else:
            variants.append(variant)
    with specialists(run) as inbox:
        rulings = run.tuner.explore(variants, inbox)
    if not run.session.book.count(RULING):
        raise Skip("there are no variants, grid values or levers to try")
    run.bench.show_duplicates(rulings)
