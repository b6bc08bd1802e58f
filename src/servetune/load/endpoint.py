"""Where a round is sent."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Endpoint:
    url: str
    """The server's base URL, without /v1."""
    model: str
    api_key: str | None = field(default=None, repr=False)
