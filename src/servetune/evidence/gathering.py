"""Gathers a session's evidence. It runs every reader that has input, and one's failure stops no other."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from servetune.common.errors import BadInput
from servetune.evidence.jit import read_cache
from servetune.evidence.logs import read_log
from servetune.evidence.requests import read_requests
from servetune.evidence.roofline import roofline, roofline_gaps
from servetune.evidence.server_view import server_gaps
from servetune.evidence.trace import read_trace
from servetune.ledger.records.evidence import Evidence, Failure, Gap
from servetune.ledger.records.launches import Request, Round
from servetune.ledger.records.session import Hardware


def gather(
    *,
    trace: Path | None = None,
    jit_cache: Path | None = None,
    compiled_since: float = 0,
    requests: Sequence[Request] = (),
    cache_hit_rate: float | None = None,
    played: Round | None = None,
    log: Path | None = None,
    log_size: int | None = None,
    model: str | None = None,
    hardware: Hardware | None = None,
    devices: int = 1,
    baseline_rate: float | None = None,
    final_rate: float | None = None,
) -> Evidence:
    """A session's evidence. Bad input raises nothing here: it is listed in `failures`.

    `cache_hit_rate` is the server's own, for requests that carry none. The roofline needs `model` and `hardware`;
    `devices` share each step, and the rates are one sequence's decode tokens a second: 1000 / TPOT in ms.
    """
    failures: list[Failure] = []

    @contextmanager
    def alone(reader: str) -> Iterator[None]:
        try:
            yield
        except BadInput as error:
            failures.append(Failure(reader=reader, cause=str(error)))

    traced = cached = logged = ceiling = None
    with alone("trace"):
        traced = read_trace(trace) if trace else None
    with alone("jit_cache"):
        cached = read_cache(jit_cache, compiled_since) if jit_cache else None
    with alone("log"):
        logged = read_log(log, log_size) if log else None
    with alone("roofline"):
        ceiling = roofline(model, hardware, devices, baseline_rate, final_rate) if model and hardware else None
    served = read_requests(requests, cache_hit_rate=cache_hit_rate)
    gaps: list[Gap] = [gap for report in (traced, cached, served, logged) if report for gap in report.gaps]
    return Evidence(
        gaps=(*gaps, *(server_gaps(played) if played else ()), *(roofline_gaps(ceiling) if ceiling else ())),
        findings=logged.findings if logged else (),
        classes=traced.classes if traced else (),
        targets=traced.targets if traced else (),
        roofline=ceiling,
        notes=tuple(note for report in (traced, cached) if report for note in report.notes),
        failures=tuple(failures),
    )
