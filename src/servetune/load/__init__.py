"""Load: a workload and a seed fix every prompt of a round, whatever the server answers."""

from servetune.load.metrics import Metrics, Request, summarise

__all__ = ["Metrics", "Request", "summarise"]
