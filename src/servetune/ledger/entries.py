"""What a session writes down. These records and their topics' names are the workspace's format."""

from enum import StrEnum
from pathlib import Path

from servetune.engines import Effect, Settings
from servetune.hosts import Hardware
from servetune.ledger.gateway import Topic
from servetune.load import Metrics, Request
from servetune.planning import Purse, Standing
from servetune.records import Record, digest
from servetune.spec.model import Spec
from servetune.verdicts import Headline, Ruling
from servetune.verdicts.quality import Answer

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


class Launch(Record):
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
    argv: tuple[str, ...] = ()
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
    cold: bool = False
    """It compiled something inside its scored round."""
    warnings: tuple[str, ...] = ()

    @property
    def finished(self) -> bool:
        return self.outcome is not Outcome.ABORTED

    @property
    def label(self) -> str:
        return " + ".join(self.candidates) or "baseline"


class Detail(Record):
    """The bulky part of a finished launch, under the same key."""

    requests: tuple[Request, ...]
    answers: tuple[Answer, ...]
    settings: Settings
    processes: list[list[str]]


class Deployment(Record):
    """How to start a stack. Words may hold {port}, {source} and sealed secrets."""

    argv: tuple[str, ...]
    env: dict[str, str]
    unset_env: tuple[str, ...]
    cwd: str
    source: str | None = None


class Caveat(Record):
    """Something that the report's reader should know or distrust."""

    text: str


OPENING = Topic("opening", Opening)
PROGRESS = Topic("progress", Progress)
PHASE = Topic("phase", Phase)
CONDITIONS = Topic("conditions", Conditions)
LAUNCH = Topic("launch", Launch)
DETAIL = Topic("detail", Detail)
PURSE = Topic("purse", Purse)
RULING = Topic("ruling", Ruling)
STANDING = Topic("standing", Standing)
HEADLINE = Topic("headline", Headline)
DEPLOYMENT = Topic("deployment", Deployment)
CAVEAT = Topic("caveat", Caveat)
