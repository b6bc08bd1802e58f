"""What is recorded of each request, and what a round's requests add up to."""

import math
from collections.abc import Iterable, Sequence

from servetune.records import Record

SCORES = {"throughput": "output_tokens_per_s", "interactivity": "interactivity_p50"}
"""The metric that each objective scores."""


class Request(Record):
    start_s: float
    """When it was sent, on a clock that the requests of one round share."""
    ttft_ms: float | None = None
    latency_ms: float | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    asked_tokens: int | None = None
    """The output tokens asked for."""
    error: str | None = None
    cut: bool = False
    """The round ended first. That is no error: its tokens and its time so far count."""
    conversation: str | None = None
    turn: int | None = None


class Metrics(Record):
    scored: int = 0
    errors: int = 0
    duration_s: float | None = None
    output_tokens_per_s: float | None = None
    interactivity_p50: float | None = None
    """Tokens a second as one user sees them, waiting included: 1 / p50(latency per output token)."""
    interactivity_p90: float | None = None
    """1 / p90(latency per output token), which is the slow tail."""
    ttft_mean_ms: float | None = None
    ttft_p50_ms: float | None = None
    ttft_p90_ms: float | None = None
    ttft_p99_ms: float | None = None
    latency_p50_ms: float | None = None
    latency_p90_ms: float | None = None
    latency_p99_ms: float | None = None
    tpot_p50_ms: float | None = None
    tpot_p90_ms: float | None = None
    tpot_p99_ms: float | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    asked_tokens: int | None = None
    """What `output_tokens` is when every reply is as long as asked. A cut request counts for what it got."""
    cached_tokens: int | None = None
    cache_hit_rate: float | None = None
    """The share of input tokens, from 0 to 1, that the server says came from its prefix cache."""


class Round(Record):
    requests: tuple[Request, ...]
    metrics: Metrics
    truncated: bool = False
    """It reached its time limit."""
    aborted: bool = False
    """The caller ended it early."""
    client_bound: bool | None = None
    """The client hardly ever waited for the server, so the server may be faster than it measured."""


def summarise(requests: Iterable[Request]) -> Metrics:
    """Failed requests are only counted. One that was cut before its first token adds its time and nothing else."""
    everything = list(requests)
    good = [r for r in everything if r.error is None]
    scored = [r for r in good if r.output_tokens or not r.cut]
    ends = [r.start_s + r.latency_ms / 1000 for r in good if r.latency_ms is not None]
    duration_s = max(ends) - min(r.start_s for r in good) if ends else None
    ttft = _sorted(r.ttft_ms for r in scored)
    latency = _sorted(r.latency_ms for r in scored)
    tpot = _sorted(_tpot_ms(r) for r in scored)
    pace = _sorted(r.latency_ms / r.output_tokens for r in scored if r.latency_ms and r.output_tokens)
    input_tokens = _total(r.input_tokens for r in scored)
    output_tokens = _total(r.output_tokens for r in scored)
    # Some engines leave the count out when it is 0, so one request that has it speaks for the rest.
    cached_tokens = _total(r.cached_tokens for r in scored)
    return Metrics(
        scored=len(scored),
        errors=len(everything) - len(good),
        duration_s=duration_s,
        output_tokens_per_s=_ratio(output_tokens, duration_s),
        interactivity_p50=_ratio(1000, _percentile(pace, 50)),
        interactivity_p90=_ratio(1000, _percentile(pace, 90)),
        ttft_mean_ms=_ratio(sum(ttft), len(ttft)),
        ttft_p50_ms=_percentile(ttft, 50),
        ttft_p90_ms=_percentile(ttft, 90),
        ttft_p99_ms=_percentile(ttft, 99),
        latency_p50_ms=_percentile(latency, 50),
        latency_p90_ms=_percentile(latency, 90),
        latency_p99_ms=_percentile(latency, 99),
        tpot_p50_ms=_percentile(tpot, 50),
        tpot_p90_ms=_percentile(tpot, 90),
        tpot_p99_ms=_percentile(tpot, 99),
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        asked_tokens=_total(r.output_tokens if r.cut else r.asked_tokens for r in scored),
        cached_tokens=cached_tokens,
        cache_hit_rate=_ratio(cached_tokens, input_tokens),
    )


def _tpot_ms(request: Request) -> float | None:
    if request.latency_ms is None or request.ttft_ms is None or not request.output_tokens:
        return None
    return _ratio(request.latency_ms - request.ttft_ms, request.output_tokens - 1)


def _sorted(values: Iterable[float | None]) -> list[float]:
    return sorted(value for value in values if value is not None and 0 <= value < math.inf)


def _total(counts: Iterable[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None


def _percentile(ordered: Sequence[float], percent: int) -> float | None:
    if not ordered:
        return None
    place = (len(ordered) - 1) * percent / 100
    low, high = ordered[math.floor(place)], ordered[math.ceil(place)]
    return low + (high - low) * (place % 1)
