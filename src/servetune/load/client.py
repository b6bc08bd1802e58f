"""The built-in client. Its event loop has a thread to itself, so nothing that the caller does can stall a stream."""

import asyncio
import contextlib
import selectors
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import aiohttp

from servetune.load.endpoint import Endpoint
from servetune.load.metrics import Round, summarise
from servetune.load.prompts import Conversation
from servetune.load.stream import Stream

POLL_S = 0.2
BUSY_SHARE = 0.85
MANY_STREAMS = 64
TICK_S = 0.001


class _IdleTimer(selectors.DefaultSelector):
    """Times the loop's waits for the server. CPU time would hide a client that shares its core."""

    idle_s = 0.0
    _woke = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        start = time.perf_counter()
        # A wake-up costs more than the chunk that it reads, so among many streams one serves a whole tick's chunks.
        if timeout != 0 and start < self._woke + TICK_S and len(self.get_map()) > MANY_STREAMS:
            time.sleep(self._woke + TICK_S - start)
        ready = super().select(timeout)
        self._woke = time.perf_counter()
        self.idle_s += self._woke - start
        return ready


class _Player:
    def __init__(self, endpoint: Endpoint, session: aiohttp.ClientSession) -> None:
        self.endpoint, self.session = endpoint, session
        self.streams: list[Stream] = []

    async def user(self, waiting: Iterator[Conversation]) -> None:
        for conversation in waiting:
            await self.converse(conversation)

    async def converse(self, conversation: Conversation) -> None:
        for number, turn in enumerate(conversation.turns):
            stream = Stream(turn, conversation.name, number)
            self.streams.append(stream)
            await stream.send(self.session, self.endpoint)


def play(
    endpoint: Endpoint, script: Sequence[Conversation], concurrency: int, limit_s: float, abort: Callable[[], bool]
) -> Round:
    stop = threading.Event()
    timer = _IdleTimer()

    def run() -> Round:
        with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(timer)) as runner:
            return runner.run(_play(endpoint, script, concurrency, limit_s, stop, timer))

    with ThreadPoolExecutor(1, "load") as thread:
        try:
            running = thread.submit(run)
            while wait([running], POLL_S).not_done and not abort():
                pass
        finally:
            stop.set()
    return running.result()


async def _play(
    endpoint: Endpoint,
    script: Sequence[Conversation],
    concurrency: int,
    limit_s: float,
    stop: threading.Event,
    timer: _IdleTimer,
) -> Round:
    # llama.cpp drops reused connections now and then, and a retry would hide real faults.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(), trust_env=False) as session:
        player, waiting = _Player(endpoint, session), iter(script)
        start, timer.idle_s = time.perf_counter(), 0.0
        users = asyncio.gather(*(player.user(waiting) for _ in range(concurrency)))
        while not users.done() and not stop.is_set() and (left_s := start + limit_s - time.perf_counter()) > 0:
            await asyncio.wait([users], timeout=min(left_s, 0.05))
        end, idle_s, unfinished, aborted = time.perf_counter(), timer.idle_s, not users.done(), stop.is_set()
        users.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await users
    requests = tuple(stream.record(start, end) for stream in player.streams)
    return Round(
        requests=requests,
        metrics=summarise(requests),
        truncated=unfinished and not aborted,
        aborted=unfinished and aborted,
        client_bound=1 - idle_s / (end - start) > BUSY_SHARE,
    )
