"""Load: a workload and a seed fix every prompt of a round, whatever the server answers."""

from servetune.load.endpoint import Beside, Endpoint
from servetune.load.exports import read_export, write_export
from servetune.load.metrics import Metrics, Request, Round, summarise
from servetune.load.rounds import check_workload, run_round, warm_up

__all__ = [
    "Beside",
    "Endpoint",
    "Metrics",
    "Request",
    "Round",
    "check_workload",
    "read_export",
    "run_round",
    "summarise",
    "warm_up",
    "write_export",
]
