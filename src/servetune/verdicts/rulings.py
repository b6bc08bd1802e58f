"""What became of each candidate, and of the session."""

from enum import StrEnum

from servetune.records import Record
from servetune.variants import Candidate, Stack


class Verdict(StrEnum):
    KEPT = "kept"
    UNCONFIRMED = "unconfirmed"
    NOT_BETTER = "not_better"
    INCONCLUSIVE = "inconclusive"
    REFUSED = "refused"
    UNMEASURED = "unmeasured"
    SKIPPED = "skipped"


class Ruling(Record):
    """A verdict with its evidence. The latest ruling on a candidate stands."""

    candidate: Candidate
    verdict: Verdict
    reason: str
    gain_pct: float | None = None
    """Over the stack that it was tried on. A refused candidate has one too, if its launch was scored."""
    interval_pct: tuple[float, float] | None = None
    launches: tuple[str, ...] = ()
    retires: bool = False
    """Whether later sessions may skip it: it was short of the bar, or gave wrong answers, on its own account."""


class Headline(Record):
    """The final stack against the baseline."""

    stack: Stack = ()
    """Empty when the defaults stand."""
    gain_pct: float = 0.0
    interval_pct: tuple[float, float] | None = None
    launches: tuple[str, ...] = ()
    reason: str
    scores: tuple[float, ...] = ()
    """Of the launches of the final stack, or of the baseline if the defaults stand."""
