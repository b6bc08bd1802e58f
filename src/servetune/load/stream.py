"""One streamed chat completion. HTTP 200 is no success until the stream has ended well."""

import time

import aiohttp
import msgspec

from servetune.load.endpoint import Endpoint
from servetune.load.metrics import Request
from servetune.load.script import Turn, encode
from servetune.text import MEGABYTE, printable


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: object = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: object = None
    kind: str | None = msgspec.field(default=None, name="object")


_decode = msgspec.json.Decoder(_Chunk).decode


class _Failed(Exception):
    """The server refused a request, or broke off its reply."""


class Stream:
    """A request in flight. Its record can be taken at any moment, so a cancelled one keeps what it got."""

    def __init__(self, turn: Turn, conversation: str, number: int) -> None:
        self._turn, self._conversation, self._number = turn, conversation, number
        self._start = time.perf_counter()
        self._first: float | None = None
        self._end: float | None = None
        self._chunks = 0
        self._usage = _Usage()
        self._finished = False
        self._error: str | None = None

    async def send(self, session: aiohttp.ClientSession, endpoint: Endpoint) -> None:
        headers = {"Content-Type": "application/json"}
        if endpoint.api_key:
            headers["Authorization"] = f"Bearer {endpoint.api_key}"
        url, body = f"{endpoint.url.rstrip('/')}/v1/chat/completions", encode(self._turn.body(endpoint.model))
        self._start = time.perf_counter()
        try:
            async with session.post(url, data=body, headers=headers, allow_redirects=False) as response:
                await self._read(response)
        except (_Failed, aiohttp.ClientError, OSError, msgspec.DecodeError, UnicodeError) as error:
            # Not the repr, which holds the request's headers.
            said = str(error) if isinstance(error, _Failed) else f"{type(error).__name__}: {error}"
            said = said.replace(endpoint.api_key, "***") if endpoint.api_key else said
            self._error = " ".join(printable(said).split())[:300]
        self._end = time.perf_counter()

    def record(self, origin: float, now: float) -> Request:
        usage = self._usage
        # A cut stream never gets its usage, and a chunk holds at least one token.
        output_tokens = self._chunks if usage.completion_tokens is None else usage.completion_tokens
        return Request(
            start_s=self._start - origin,
            ttft_ms=None if self._first is None else (self._first - self._start) * 1000,
            latency_ms=((self._end or now) - self._start) * 1000,
            input_tokens=usage.prompt_tokens,
            output_tokens=output_tokens,
            cached_tokens=usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None,
            asked_tokens=self._turn.output_tokens,
            error=self._error,
            cut=self._end is None,
            conversation=self._conversation,
            turn=self._number,
        )

    async def _read(self, response: aiohttp.ClientResponse) -> None:
        if response.status != 200:
            said = await response.content.read(2000)
            raise _Failed(f"HTTP {response.status}: {said.decode(errors='replace')}")
        rest = b""
        while data := await response.content.readany():
            *lines, rest = (rest + data).split(b"\n")
            for line in lines:
                if line and self._line(line):
                    return
            if len(rest) > MEGABYTE:
                raise _Failed("a line of the stream is over 1 MB")
        if not self._line(rest) and not self._finished:
            raise _Failed(f"the stream ended before its reply did, after {self._chunks} chunks")

    def _line(self, line: bytes) -> bool:
        """Takes in one line of server-sent events, and says whether it is the last."""
        name, _, payload = line.partition(b":")
        payload = payload.strip()
        if name == b"error" or (name == b"event" and payload == b"error"):
            raise _Failed(f"error event: {payload.decode(errors='replace')}")
        if name != b"data" or not payload:
            return False
        if payload == b"[DONE]":
            return True
        chunk = _decode(payload)
        if chunk.error or chunk.kind == "error":
            raise _Failed(f"error event: {payload.decode(errors='replace')}")
        self._usage = chunk.usage or self._usage
        for choice in chunk.choices or ():
            delta = choice.delta
            if delta and (delta.content or delta.reasoning or delta.reasoning_content or delta.tool_calls):
                self._chunks += 1
                self._first = self._first or time.perf_counter()
            if choice.finish_reason in ("abort", "error"):
                raise _Failed(f"the server ended the reply with {choice.finish_reason!r}")
            self._finished = self._finished or bool(choice.finish_reason)
        return False
