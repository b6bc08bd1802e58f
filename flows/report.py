"""The last phase: the headline."""

from servetune.flows.run import Run, phase
from servetune.ledger.entries import DEPLOYMENT, HEADLINE


@phase
def report(run: Run) -> None:
    """Compares the final stack with the baseline on fresh pairs, and says what to deploy."""
    headline = run.tuner.conclude()
    run.session.book.add(DEPLOYMENT, run.rig.deployment(headline.stack))
    run.session.book.add(HEADLINE, headline)
