"""Planning: which launch comes next, as a function of the bench's answers and a seed. It reads no clock."""

from servetune.planning.bench import Bench, Order, Purse, Role, Sample, Standing
from servetune.planning.memory import Earlier, Memory, Setting, Shift, since
from servetune.planning.queue import Admission, Inbox, Proposal
from servetune.planning.sweep import Curve, Rung, curve
from servetune.planning.tuner import Tuner

__all__ = [
    "Admission",
    "Bench",
    "Curve",
    "Earlier",
    "Inbox",
    "Memory",
    "Order",
    "Proposal",
    "Purse",
    "Role",
    "Rung",
    "Sample",
    "Setting",
    "Shift",
    "Standing",
    "Tuner",
    "curve",
    "since",
]
