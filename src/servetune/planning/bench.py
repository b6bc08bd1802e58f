"""All that the planner knows of the world. Given the same answers, it makes the same calls in the same order."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Protocol

from servetune.records import Record
from servetune.variants import Stack
from servetune.verdicts import Ruling


class Role(StrEnum):
    BASELINE = "baseline"
    SCREEN = "screen"
    RACE = "race"
    CONFIRM = "confirm"
    FINAL = "final"
    PROFILE = "profile"
    """Never scored."""
    SWEEP = "sweep"


class Order(Record):
    """One launch. No two orders of a session share the identity of their stack, their seed and their repeat."""

    stack: Stack
    seed: int
    """Picks the prompts. A pair shares its seed."""
    repeat: int
    role: Role
    group: str
    """Names the comparison that the launch belongs to."""
    concurrency: int | None = None
    """A sweep's, in place of the workload's own."""


class Sample(Record):
    """What a launch gave."""

    launch: str
    score: float | None = None
    """The objective; more is better."""
    failure: str | None = None
    """Why it did not build, start, finish or take effect."""
    refusal: str | None = None
    """The gate that it failed. It may have a score all the same."""
    wrong_answers: bool = False
    """The refusal is the quality gate's no, which holds for this model on any hardware."""
    out_of_time: bool = False
    """The deadline cut it, or came before it, which says nothing about the stack."""
    truncated: bool = False
    throughput: float | None = None
    interactivity_p90: float | None = None
    stall_ratio: float | None = None
    """Mean TTFT over median TTFT."""
    host: str = ""


class Purse(Record):
    """What is left to spend. None: no limit."""

    minutes_left: float | None = None
    launch_minutes: float | None = None
    """What one launch takes, going by those measured. None before the first."""
    launches_left: int | None = None
    hosts: int = 1


class Standing(Record):
    """Where the session stands."""

    noise_pct: float | None = None
    """The standard deviation of one launch's score."""
    detectable_pct: float | None = None
    """The smallest gain that the budget confirms four times in five. None if it cannot pay for pairs."""
    stack: Stack = ()
    """What has been kept so far."""
    best_gain_pct: float | None = None
    """The gain of what looks best so far, confirmed or not. It shows progress, and decides nothing."""


class Bench(Protocol):
    def identity(self, stack: Stack) -> str:
        """The same for all stacks that would run the same configuration. Called often."""

    def measure(self, groups: Sequence[Sequence[Order]]) -> list[list[Sample]]:
        """One sample for each order. A group runs in order on one host; groups may run side by side."""

    def purse(self) -> Purse:
        """Read after each `measure` and as each step begins. A replay gets the same readings in the same order."""

    def rule(self, ruling: Ruling) -> None:
        """Records a ruling, which replaces any earlier one on a candidate of that name."""

    def note(self, standing: Standing) -> None: ...
