"""The requests that every launch is scored on."""

from typing import Annotated, Literal

from pydantic import Field

from servetune.records import digest
from servetune.spec.section import Lowercase, Section


class Workload(Section):
    """The requests that every launch is scored on."""

    kind: Annotated[Literal["fixed", "agentic"], Lowercase] = "fixed"
    """fixed: unrelated prompts of one length. agentic: conversations that are resent whole at each turn."""
    requests: int = Field(64, ge=1, le=100_000)
    """Requests in a round of a fixed workload."""
    concurrency: int = Field(8, ge=1, le=4096)
    """Requests, or conversations, in flight at once."""
    input_tokens: int = Field(1024, ge=1, le=2_000_000)
    """Length of a prompt, or of a conversation's first prompt. Approximate; scores use the server's counts."""
    output_tokens: int = Field(128, ge=1, le=200_000)
    """Length of each reply."""
    conversations: int = Field(8, ge=1, le=100_000)
    """Conversations in a round of an agentic workload."""
    turns: int = Field(4, ge=1, le=1000)
    """Requests in each conversation."""
    turn_tokens: int = Field(256, ge=1, le=2_000_000)
    """New input at each later turn, on top of the conversation so far."""
    round_seconds: float = Field(600, gt=0, le=86_400)
    """Time limit of a round. A round that reaches it is truncated, and still counts."""

    @property
    def agentic(self) -> bool:
        return self.kind == "agentic"

    def identity(self) -> str:
        """The same for workloads that send the same requests."""
        unused = {"requests"} if self.agentic else {"conversations", "turns", "turn_tokens"}
        return digest(self.model_dump(exclude=unused))
