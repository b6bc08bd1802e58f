"""Launches, their rounds and their requests, and the comparisons that pairs of launches belong to."""

import math
from collections.abc import Iterable
from enum import StrEnum

from servetune.common.records import Record
from servetune.ledger.records import Entry, NamedEntry
from servetune.ledger.records.candidates import Names, Verdict


class Request(Record):
    """The timings and token counts of one request."""

    start_s: float
    """When it was sent, or at a rate when it was due, on a clock that the requests of one round share."""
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
    lag_ms: float | None = None
    """How long after it was due it was sent. Its other times include that."""


class Metrics(Record):
    """What the requests of one round add up to."""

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
    itl_p50_ms: float | None = None
    """Of the gaps between the chunks of a reply, over all replies."""
    itl_p99_ms: float | None = None
    send_lag_p99_ms: float | None = None
    goodput_per_s: float | None = None
    """The requests a second that were each answered within the limits."""
    queue_growth: float | None = None
    """At a rate, the seconds by which the wait grew in each second."""
    limited: dict[str, float] = {}
    """The figure for each key of the spec's limits."""


class ServerView(Record):
    """What the server's own metrics and its devices said during a round. Shares are from 0 to 1."""

    queue_mean: float | None = None
    queue_max: float | None = None
    kv_use_max: float | None = None
    preemptions: float | None = None
    draft_acceptance: float | None = None
    power_w: float | None = None
    """The mean, summed over the devices that the host's servers see."""
    memory_gb: float | None = None
    """The peak, summed likewise."""


class Round(Record):
    """One run of the workload at one load."""

    concurrency: int
    metrics: Metrics
    truncated: bool = False
    """It reached its time limit, and still counts."""
    cold: str | None = None
    """The sign that the server compiled something meanwhile."""
    refusal: str | None = None
    """The gate or the limit that it did not meet."""
    silence_s: float | None = None
    """The longest time in which requests were open and the server sent nothing."""
    rate: float | None = None
    """The requests a second that it was sent at, whatever `concurrency` is."""
    behind: str | None = None
    """How the client fell behind its rate. Such a round is not scored."""
    held: bool | None = None
    """In a search for capacity, whether it held every limit with a steady queue."""
    over_limit: float | None = None
    """In that search, its worst figure divided by its limit."""
    server: ServerView = ServerView()


class Role(StrEnum):
    """Why a launch was made."""

    BASELINE = "baseline"
    SCREEN = "screen"
    RACE = "race"
    """A further screening launch of candidates that have all had one."""
    CONFIRM = "confirm"
    FINAL = "final"
    PROFILE = "profile"
    SWEEP = "sweep"


class Cause(StrEnum):
    """Why a launch was aborted."""

    SERVER = "server"
    DEADLINE = "deadline"
    HOST = "host"
    PAUSE = "pause"
    """Its host stood still during a round."""
    START = "start"
    """It did not start, and is tried again before anything is blamed."""
    INTERRUPTED = "interrupted"


class Answer(StrEnum):
    """The result of a check, which may be that it could not tell."""

    YES = "yes"
    NO = "no"
    UNKNOWN = "unknown"


class Effect(Record):
    """Whether a change took effect in the server."""

    answer: Answer
    reason: str


class Proof(Record):
    """Whether a server ran the patched copy of its source."""

    ran: bool | None
    """None: could not tell."""
    detail: str


class Accuracy(Record):
    """The perplexity of a stack's weights, and of the baseline's on the same text."""

    perplexity: float
    baseline: float
    text: str

    @property
    def loss_pct(self) -> float:
        return 100 * (self.perplexity / self.baseline - 1)


class StartedProcess(Record):
    """The command of one process of a layout, with its secrets sealed."""

    name: str
    argv: tuple[str, ...]
    env: dict[str, str] = {}


class LaunchStart(Entry):
    """The part of a launch that counting needs, which is much quicker to read than the whole."""

    topic = "launch"
    id: str
    processes: tuple[StartedProcess, ...] = ()

    @property
    def key(self) -> str:
        return self.id

    @property
    def started(self) -> bool:
        """False if it failed before its server, as in a build."""
        return bool(self.processes)


class Order(Record):
    """What a launch is asked to run."""

    role: Role
    candidates: Names
    kept: Names = ()
    """The stack that had been kept by then."""
    seed: int
    """Picks the prompts. The two launches of a pair share it."""
    repeat: int = 0
    """How many launches of this configuration had these prompts before."""
    by_sampler: bool = False
    comparison: int | None = None
    pair: int | None = None
    """Pairs are numbered through the whole session."""
    loads: tuple[int, ...] = ()
    """A sweep's concurrencies."""
    short: bool = False
    """It plays only the first part of its round, which is enough to rank it and never to keep it."""
    round_seconds: float | None = None
    """A round that takes longer is clearly a loser's, and is cut."""

    @property
    def added(self) -> frozenset[str]:
        """The candidates that it tries on top of the kept stack."""
        return frozenset(self.candidates).difference(self.kept)

    @property
    def label(self) -> str:
        return " + ".join(self.candidates) or "baseline"


class Launch(Order, LaunchStart):
    """One start of a server, with all that was measured on it.

    It is written before the server starts, as aborted by an interruption, and again when it has ended.
    """

    flow_run: str | None = None
    phase: str
    engine_version: str | None = None
    build: str | None = None
    """A hash of the engine build that it ran: its version, its program and that program's files."""
    artifacts: tuple[str, ...] = ()
    """The keys of those that it used."""
    accuracy: Accuracy | None = None
    host: str
    started_at: float
    seconds: float | None = None
    cause: Cause | None = Cause.INTERRUPTED
    """Why it was aborted. None if it finished."""
    failure: str | None = None
    failed_to_start: bool = False
    crash: str | None = None
    """The lines of its log that name the cause of its failure."""
    log_tail: str | None = None
    rounds: tuple[Round, ...] = ()
    """Those of an aborted launch do not count, and only show how far it got."""
    score: float | None = None
    """What the objective made of its rounds. More is better. Throughput and capacity are for the baseline's devices."""
    short_score: float | None = None
    """What its round had scored by the point where a short one ends. None if the workload cannot be shortened."""
    short_seconds: float | None = None
    """How far into the round that was."""
    devices: int | None = None
    log_size: int | None = None
    """The bytes in server.log before we stopped the server. What it logs as it is stopped is no evidence."""
    effect: Effect | None = None
    own_effects: dict[str, Effect] = {}
    """By candidate, the part of `effect` that is about its own flags."""
    traffic: Effect | None = None
    """Behind a router: whether every worker got requests, and the decoders their prompts from the transfer."""
    eval_score: float | None = None
    refusal: str | None = None
    """The gate that it failed. It may have a score all the same."""
    over_limit: float | None = None
    """Its worst figure divided by its limit, if a breach of the limits is all that it was refused for."""
    wrong_answers: bool = False
    """The refusal is the quality gate's."""
    source: str | None = None
    """The content hash of the source that it was started from."""
    proof: Proof | None = None
    """Only the first launch of a patched source is asked for one."""
    warnings: tuple[str, ...] = ()

    @property
    def finished(self) -> bool:
        return self.cause is None

    @property
    def lost(self) -> bool:
        """Whether it was aborted for a reason that says nothing about its stack, so that it is made again."""
        return self.cause in (Cause.HOST, Cause.PAUSE, Cause.START, Cause.INTERRUPTED)

    @property
    def main_round(self) -> Round:
        """The one that a score rests on: the highest rate that held in a search for capacity, else the last."""
        held = (each for each in self.rounds if each.held and each.rate)
        return max(held, key=lambda each: each.rate or 0, default=self.rounds[-1])

    @property
    def truncated(self) -> bool:
        """A search for capacity overloads the server on purpose, so its rounds are left out."""
        return any(each.truncated for each in self.rounds if each.held is None and not each.behind)

    @property
    def outcome(self) -> str:
        return "aborted" if self.cause else "truncated" if self.truncated else "complete"

    @property
    def cold(self) -> str | None:
        return self.main_round.cold if self.finished and self.rounds else None

    @property
    def metrics(self) -> Metrics | None:
        return self.main_round.metrics if self.finished and self.rounds else None

    @property
    def scored(self) -> bool:
        """Whether it has a score on the session's own workload that can stand in a ratio."""
        return self.finished and self.role is not Role.SWEEP and 0 < (self.score or 0) < math.inf

    @property
    def fault(self) -> str | None:
        """What this launch holds against its stack: a crash, a failed gate or the lack of a score."""
        if self.cause is Cause.SERVER:
            said = self.crash or (self.log_tail or "").rpartition("\n")[2]
            return f"{self.failure}; its log says: {said}" if said else self.failure
        return None if self.cause else self.refusal or (None if self.scored else "the launch gave no score")


def samples_of(launches: Iterable[Launch]) -> list[Launch]:
    """The launches that say something about a stack's score. One that was cold gives way to its repeat."""
    found: dict[tuple[Names, int, int], Launch] = {}
    for launch in launches:
        if launch.role not in (Role.PROFILE, Role.SWEEP) and not launch.lost:
            key = launch.candidates, launch.seed, launch.repeat
            found[key] = launch if launch.finished else found.get(key, launch)
    return list(found.values())


class Requests(NamedEntry):
    """Every request of a finished launch, round by round, under the launch's id."""

    topic = "requests"
    rounds: tuple[tuple[Request, ...], ...]


class Comparison(Entry):
    """One stack against another on fresh pairs. It is written when it is planned, and again with its verdict."""

    topic = "comparison"
    number: int
    role: Role
    new: Names
    old: Names
    most_pairs: int = 0
    """Fixed before the first pair is run. 0: it has yet to be planned."""
    leave: int = 0
    """The launches that it must leave for later work."""
    earlier_ratios: tuple[float, ...] = ()
    """The log ratios of pairs of these same stacks, from comparisons that ended undecided."""
    discarded: tuple[int, ...] = ()
    """The pairs that were run again, since one side stalled."""
    verdict: Verdict | None = None
    reason: str = ""
    gain_pct: float | None = None
    """None if it ended before its first look, and so took no chance of a false claim."""
    interval_pct: tuple[float, float] | None = None
    failed_launch: str | None = None
    """The launch of the new stack that ended it, by a crash or a failed gate."""
    lost: str | None = None
    """The guarded figure that ended it."""

    @property
    def key(self) -> str:
        return str(self.number)
