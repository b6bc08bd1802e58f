"""Load: a workload and a seed fix every prompt of a round, whatever the server answers."""

from servetune.load.endpoint import Endpoint
from servetune.load.exports import read_export, write_export
from servetune.load.metrics import Metrics, Request, Round, summarise
from servetune.load.rounds import run_round, warm_up

__all__ = [
    "Endpoint",
    "Metrics",
    "Request",
    "Round",
    "read_export",
    "run_round",
    "summarise",
    "warm_up",
    "write_export",
]
