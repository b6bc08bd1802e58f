"""The first phase: the server as it runs today."""

from servetune.flows.run import Run, phase
from servetune.launch.launcher import Launcher
from servetune.launch.rig import Rig
from servetune.load import Metrics
from servetune.planning import Tuner
from servetune.proposals import variants_to_try
from servetune.records import digest
from servetune.tasks.bench import LedgerBench
from servetune.verdicts.gates import broken_limit


@phase
def baseline(run: Run) -> None:
    """Measures the server as it runs today, and how much one launch differs from the next."""
    session, spec = run.session, run.session.spec
    run.rig = Rig(spec, session.home, session.secrets)
    run.rig.inspect(session.hosts[0])
    if run.rig.baseline != run.rig.as_written:
        session.warn("The prefix cache was turned on for the agentic workload. Its worth is no part of the gain.")
    launcher = Launcher(session, run.rig)
    run.bench = LedgerBench(launcher)
    run.variants = variants_to_try(spec)
    run.tuner = Tuner(run.bench, spec.budget, spec.goal, seed=int(digest(session.id)[:8], 16))
    run.tuner.baseline()
    if launcher.reference and (why := broken_limit(launcher.reference.launch.metrics or Metrics(), spec.limits)):
        session.warn(f"The baseline does not meet the limits: {why}.")
