"""What only Prefect's UI needs must never cost a session."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import httpx
from prefect.concurrency.asyncio import ConcurrencySlotAcquisitionError
from prefect.exceptions import PrefectException

log = logging.getLogger(__name__)


@contextmanager
def despite_outage(doing: str) -> Iterator[None]:
    try:
        yield
    except (httpx.HTTPError, PrefectException, ConcurrencySlotAcquisitionError, TimeoutError) as error:
        log.warning("Prefect could not %s: %s", doing, error)
