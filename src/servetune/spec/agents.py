"""The spec's [kernel] and [agents] sections. A key is named here, and never written here."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from servetune.spec.section import Lowercase, OneOrMany, Section, SpecPath, Words, beside_spec

PRESET_NAMES = ("claude-code", "codex")


def _beside_spec(word: str, info: ValidationInfo) -> str:
    """An agent runs elsewhere, so a file beside the spec is named in full. Links stay: a venv's python is one."""
    if not re.search(r"[/.]", word) or len(word) > 255 or word.startswith(("/", "-")):
        return word
    path = beside_spec(str(PurePosixPath(word).parent), info) / PurePosixPath(word).name
    return str(path) if path.is_file() else word


def _agent_command(words: list[str], info: ValidationInfo) -> list[str]:
    if not words:
        return words
    if not any("{handoff}" in word for word in words):
        preset = re.sub(r"^claude$", "claude-code", words[0].lower().replace("_", "-"))
        if preset in PRESET_NAMES:
            return [preset, *words[1:]]
    return [_beside_spec(word, info) for word in words]


def _variable_name(value: str) -> str:
    # The value is not quoted in the message, since it may be the key itself.
    if value and not re.fullmatch(r"[A-Z_][A-Z0-9_]{0,63}", value):
        raise ValueError("give the upper-case name of a variable that holds the key, and never the key itself")
    return value


AgentCommand = Annotated[Words, AfterValidator(_agent_command)]
VariableName = Annotated[str, AfterValidator(_variable_name)]


class Kernel(Section):
    """The coding agent that writes kernels. Without one, the kernel phase writes the hand-off and ends."""

    agent: AgentCommand = []
    """A command, in which {handoff} is the hand-off's path; or claude-code or codex, and any further flags."""
    allowed_paths: Annotated[list[str], OneOrMany] = []
    """Files, folders or globs in the source that the agent may change. Empty: all of the source."""
    read_paths: Annotated[list[SpecPath], OneOrMany] = []
    """Other source roots for the agent to read, such as a kernel library."""
    targets: int = Field(2, ge=1, le=20)
    """How many of the hottest targets the agent works on."""
    attempts: int = Field(3, ge=1, le=20)
    """The most attempts at one target. Each is told what became of the earlier ones."""
    attempt_minutes: float = Field(20, gt=0, le=1440)
    """The time for one attempt, after which the agent is stopped."""
    credentials: str = ""
    """The name of an Agent Credentials block whose key a preset gets. Empty: the CLI's own key or login."""

    @field_validator("allowed_paths")
    @classmethod
    def _inside_source(cls, written: list[str]) -> list[str]:
        paths = [PurePosixPath(path.strip().replace("\\", "/")) for path in written if path.strip()]
        for path in paths:
            if path.is_absolute() or ".." in path.parts:
                raise ValueError(f"{str(path)!r} is not inside the source; start it at the source's top folder")
        return [str(path) for path in paths]


class Agents(Section):
    """The model behind specialists, the critic and baseline repair. Without `api` or `command`, there are none."""

    api: Annotated[Literal["none", "openai", "anthropic"], Lowercase] = "none"
    """The wire format of the endpoint."""
    model: str = ""
    """The model's name at the endpoint."""
    base_url: str = ""
    """A compatible endpoint, as its SDK takes it: with /v1 for openai, without for anthropic. Empty: the vendor's."""
    command: AgentCommand = []
    """In place of `api`: a command, in which {handoff} is the question's path; or claude-code or codex."""
    key_env: VariableName = ""
    """The variable that holds the key. Empty: the vendor's usual one, and no key at all for a `base_url`."""
    credentials: str = ""
    """In place of `key_env`: the name of an Agent Credentials block."""
    specialists: bool = True
    """Ask a specialist for proposals about each gap."""
    critic: bool = False
    """Have each patch reviewed before it costs a launch."""
    repair_tries: int = Field(2, ge=0, le=10)
    """How many repairs may be tried when the baseline does not start. 0: none."""
    call_minutes: float = Field(5, gt=0, le=240)
    """The time for one question, with all its retries."""
    retries: int = Field(3, ge=0, le=10)
    """Further requests after a rate limit, a server error, a lost connection or an unusable answer."""
    max_tokens: int = Field(8192, ge=1, le=200_000)
    """The longest answer that the endpoint may give."""

    @field_validator("base_url")
    @classmethod
    def _plain_url(cls, value: str) -> str:
        url = urlsplit(value := value.strip())
        if value and (url.scheme not in ("http", "https") or not url.hostname or url.port == 0):
            raise ValueError("give a URL such as http://127.0.0.1:8080/v1")
        if url.username or url.password or url.query:
            raise ValueError("a URL may hold no password or query, since specs are stored; use key_env or credentials")
        return value

    @model_validator(mode="after")
    def _one_back_end(self) -> Self:
        if self.api != "none" and self.command:
            raise ValueError("`api` and `command` are both given; remove one")
        if self.key_env and self.credentials:
            raise ValueError("`key_env` and `credentials` are both given; remove one")
        if self.api != "none" and not self.model:
            raise ValueError("`api` needs `model`, the model's name at the endpoint")
        if not self.enabled and (self.model or self.base_url or self.critic):
            raise ValueError('nothing would be asked; add api = "openai", api = "anthropic" or a `command`')
        return self

    @property
    def enabled(self) -> bool:
        return self.api != "none" or bool(self.command)
