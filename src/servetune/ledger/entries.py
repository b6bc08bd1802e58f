"""What a session writes down. These records and their topics' names are the workspace's format."""

from enum import StrEnum
from pathlib import Path

from servetune.agents import Advice, Attempt, Review
from servetune.engines import Effect, Settings
from servetune.engines.scripts import PreparedScript
from servetune.evidence import Evidence
from servetune.hosts import Hardware
from servetune.ledger.gateway import Topic
from servetune.load import Metrics, Request
from servetune.patches import Patch, Proof, Series
from servetune.planning import Curve, Purse, Role, Setting, Shift, Standing
from servetune.records import Record, digest
from servetune.spec.model import Spec
from servetune.variants import Change
from servetune.verdicts import Headline, Ruling, Verdict
from servetune.verdicts.quality import ProbeReply

PHASES = ("baseline", "explore", "integrate_patch", "kernel_agent", "report")


class Opening(Record):
    spec: Spec
    """With its secrets sealed."""
    spec_file: Path | None
    home: Path
    """Where the spec's relative paths start."""
    started_at: float
    servetune: str


class Status(StrEnum):
    RUNNING = "running"
    COMPLETE = "complete"
    FAILED = "failed"
    CANCELLED = "cancelled"
    INTERRUPTED = "interrupted"
    """Never written: it is running, by the ledger, and its process is gone."""


class Progress(Record):
    status: Status
    reason: str | None = None
    spent_s: float = 0
    flow_run: str | None = None


class PhaseStatus(StrEnum):
    DONE = "done"
    SKIPPED = "skipped"
    FAILED = "failed"


class Phase(Record):
    name: str
    status: PhaseStatus
    reason: str | None = None


class Conditions(Record):
    """All that a measurement depends on besides its configuration."""

    model: str
    hardware: Hardware
    engine_version: str | None
    program: tuple[str, ...]
    files: dict[str, str]
    """The content of each file that the command names."""
    outputs: tuple[str, ...] = ()
    """Those of the files that the first launch changed, such as a log. They are no part of the build."""
    source: str | None = None
    script: str | None = None
    workload: str

    @property
    def build(self) -> str:
        inputs = sorted(content for name, content in self.files.items() if name not in self.outputs)
        return digest(self.engine_version, self.program, inputs, self.source, self.script)

    def digests(self) -> dict[str, str]:
        hardware = self.hardware.identity
        return {"model": self.model, "hardware": hardware, "engine build": self.build, "workload": self.workload}


class Outcome(StrEnum):
    COMPLETE = "complete"
    TRUNCATED = "truncated"
    ABORTED = "aborted"


class Cause(StrEnum):
    """Why a launch was aborted."""

    SERVER = "server"
    DEADLINE = "deadline"
    HOST = "host"
    INTERRUPTED = "interrupted"


class Start(Record):
    """The part of a launch that counting needs, which is much quicker to read than the whole."""

    argv: tuple[str, ...] = ()

    @property
    def started(self) -> bool:
        """False if it failed before its server, as in a build."""
        return bool(self.argv)


class Launch(Start):
    """Written before the server starts, as aborted by an interruption, and again when it has ended."""

    id: str
    key: str
    session: str
    flow_run: str | None
    phase: str
    role: str
    group: str
    candidates: tuple[str, ...]
    identity: str
    """The content hash of the configuration that it ran."""
    stack_version: int
    """How many candidates had been kept by then."""
    seed: int
    repeat: int
    engine: str
    engine_version: str | None
    host: str
    env: dict[str, str] = {}
    started_at: float
    seconds: float | None = None
    outcome: Outcome = Outcome.ABORTED
    cause: Cause | None = Cause.INTERRUPTED
    failure: str | None = None
    log_tail: str | None = None
    score: float | None = None
    metrics: Metrics | None = None
    effect: Effect | None = None
    eval_score: float | None = None
    refusal: str | None = None
    wrong_answers: bool = False
    source: str | None = None
    """The content hash of the source that it was started from."""
    proof: Proof | None = None
    """Whether it ran the patched copy. Only the first launch of a source is asked."""
    cold: str | None = None
    """The sign that it compiled something inside its scored round."""
    warnings: tuple[str, ...] = ()

    @property
    def scored(self) -> bool:
        """Whether its score is on the session's own workload."""
        return self.score is not None and self.role != Role.SWEEP

    @property
    def finished(self) -> bool:
        return self.outcome is not Outcome.ABORTED

    @property
    def label(self) -> str:
        return " + ".join(self.candidates) or "baseline"


class Detail(Record):
    """The bulky part of a finished launch, under the same key."""

    requests: tuple[Request, ...]
    answers: tuple[ProbeReply, ...]
    settings: Settings
    processes: list[list[str]]


class Deployment(Record):
    """How to start a stack. Words may hold {port}, sealed secrets and ${host:NAME}, a variable of the host's."""

    argv: tuple[str, ...]
    env: dict[str, str]
    unset_env: tuple[str, ...]
    cwd: str


class Caveat(Record):
    """Something that the report's reader should know or distrust."""

    text: str


class Overlap(Record):
    """A measured patch that has at least half of another's lines."""

    patch: str
    verdict: Verdict
    share: float


class Patchset(Record):
    patches: tuple[Patch, ...]


class Names(Record):
    names: tuple[str, ...]


class Moment(Record):
    at: float


class Curves(Record):
    baseline: Curve
    final: Curve | None
    """None when the defaults stand."""


class Trend(Record):
    since: str
    """The session before this one."""
    shift: Shift


OPENING = Topic("opening", Opening)
PROGRESS = Topic("progress", Progress)
PHASE = Topic("phase", Phase)
CONDITIONS = Topic("conditions", Conditions)
LAUNCH = Topic("launch", Launch)
START = Topic(LAUNCH.name, Start)
DETAIL = Topic("detail", Detail)
PURSE = Topic("purse", Purse)
RULING = Topic("ruling", Ruling)
STANDING = Topic("standing", Standing)
HEADLINE = Topic("headline", Headline)
DEPLOYMENT = Topic("deployment", Deployment)
CAVEAT = Topic("caveat", Caveat)
SCRIPT = Topic("script", PreparedScript)
PROPOSED = Topic("proposed", Patchset)
"""The patches that the session began with, so that a resume does not read their files again."""
PATCH = Topic("patch", Patch)
"""Each patch that was grounded, under its candidate's name."""
OVERLAP = Topic("overlap", Overlap)
SERIES = Topic("series", Series)
EVIDENCE = Topic("evidence", Evidence)
ADVICE = Topic("advice", Advice)
REVIEW = Topic("review", Review)
ATTEMPT = Topic("attempt", Attempt)
REPAIR = Topic("repair", Change)
ARRIVALS = Topic("arrivals", Names)
"""Which specialists had answered at each look, since a replay must meet them at the same ones."""
REMEMBERED = Topic("remembered", Moment)
"""The session draws on what others had written by then."""
SWEEP = Topic("sweep", Curves)
TREND = Topic("trend", Trend)
SETTING = Topic("setting", Setting)
"""What the session's verdicts hold for, as later sessions compare it."""
