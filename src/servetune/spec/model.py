"""The spec's tables."""

from datetime import datetime
from typing import Annotated, Literal, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from servetune.spec.budget import Budget
from servetune.spec.explore import Explore
from servetune.spec.hosts import HostSpec
from servetune.spec.section import Environment, Lowercase, OneOrMany, Section, Words, beside_spec
from servetune.spec.workload import Workload


def _path_or_name(value: str, info: ValidationInfo) -> str:
    """Paths become absolute; a hub id, a URL or a program on PATH stays as it is."""
    value = value.strip()
    is_path = value.startswith(("~", "./", "../")) or (value[:1] not in ("", "/") and beside_spec(value, info).exists())
    return str(beside_spec(value, info)) if is_path else value


PathOrName = Annotated[str, AfterValidator(_path_or_name)]
Limit = Annotated[float | None, Field(gt=0)]


class Server(Section):
    """The server to tune, as it runs today."""

    engine: Annotated[Literal["llama.cpp", "vllm", "sglang", "custom"], Lowercase]
    """`custom` is any OpenAI-compatible server with /health."""
    model: PathOrName = ""
    """A path or a hub id. Only a `custom` server may leave it out."""
    args: Words = []
    """Flags appended to the command."""
    env: Environment = {}
    """Variables set for the server."""
    command: Words = []
    """Starts the server, in place of the engine's own command. {port}, {model} and {source} are filled in."""
    python: PathOrName = ""
    """The interpreter that has vLLM or SGLang installed. By default, `python3` on the host."""
    start_timeout_s: float = Field(default=1800, gt=0)
    """How long a server that is still alive may take to become healthy."""

    @model_validator(mode="after")
    def _can_start(self) -> Self:
        if self.engine == "custom" and not self.command:
            raise ValueError('a custom engine needs a command, such as ["python", "server.py", "--port", "{port}"]')
        if self.engine != "custom" and not self.model:
            raise ValueError(f"{self.engine} needs a model; give its path or hub id")
        if self.command and not any("{port}" in word for word in [*self.command, *self.args, *self.env.values()]):
            raise ValueError('the command must listen where servetune says; add "--port", "{port}" to it')
        return self


class Quality(Section):
    """The gate that every keep passes."""

    drift: float = Field(default=0.04, gt=0, le=1)
    """How far token probabilities may move from the baseline's: their mean total variation distance."""
    tokens: int = Field(default=32, ge=4, le=1024)
    """How much of each probe's reply is compared. A reasoning model needs enough to get past its preamble."""
    command: Words = []
    """An evaluation, such as lm-eval, that prints a score on its last line. {url} and {model} are filled in."""
    tolerance: float = Field(default=0.01, ge=0)
    """How far that score may fall below the baseline's."""
    timeout_s: float = Field(default=3600, gt=0)
    """The evaluation's time limit."""


class Limits(Section):
    """What a kept stack must stay within."""

    ttft_p50_ms: Limit = None
    """Median time to the first token."""
    ttft_p90_ms: Limit = None
    """90th percentile of the time to the first token."""
    ttft_p99_ms: Limit = None
    """99th percentile of the time to the first token."""
    tpot_p90_ms: Limit = None
    """90th percentile of the time per output token."""
    latency_p90_ms: Limit = None
    """90th percentile of a request's whole time."""
    failed_pct: float = Field(default=0, ge=0, le=100)
    """The share of a round's requests that may fail."""


class Schedule(Section):
    """When `servetune serve` starts a session by itself."""

    cron: str = ""
    """Five cron fields, such as `0 2 * * *`."""
    timezone: str = "UTC"
    """An IANA name, such as `Europe/Berlin`."""

    @field_validator("cron")
    @classmethod
    def _is_cron(cls, cron: str) -> str:
        try:
            if cron:
                CronSim(cron, datetime.now())
        except CronSimError as error:
            raise ValueError(f"{str(error).lower()}; give five fields, such as '0 2 * * *'") from error
        return cron

    @field_validator("timezone")
    @classmethod
    def _is_timezone(cls, name: str) -> str:
        try:
            return ZoneInfo(name).key
        except (ZoneInfoNotFoundError, ValueError, OSError) as error:
            raise ValueError(f"{name!r} is not a time zone; use a name such as 'Europe/Berlin'") from error


class Spec(Section):
    """A tuning session."""

    name: str = Field(default="", max_length=100)
    """Names the sessions and the deployment. By default, the file's name."""
    objective: Annotated[Literal["auto", "throughput", "interactivity"], Lowercase] = "auto"
    """What to raise. `auto` is interactivity for an agentic workload, else throughput."""
    server: Server
    workload: Workload = Workload()
    explore: Explore = Explore()
    quality: Quality = Quality()
    limits: Limits = Limits()
    budget: Budget = Budget()
    hosts: Annotated[list[HostSpec], OneOrMany] = []
    """Where servers run. By default, on this machine."""

    @property
    def goal(self) -> str:
        """The objective, with `auto` decided."""
        by_workload = "interactivity" if self.workload.agentic else "throughput"
        return by_workload if self.objective == "auto" else self.objective
