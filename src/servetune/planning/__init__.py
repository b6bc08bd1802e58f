"""Planning: which launch comes next, as a function of the bench's answers and a seed. It reads no clock."""

from servetune.planning.bench import Bench, Order, Purse, Role, Sample, Standing
from servetune.planning.tuner import Tuner

__all__ = ["Bench", "Order", "Purse", "Role", "Sample", "Standing", "Tuner"]
