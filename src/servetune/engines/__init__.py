"""Engines: what each kind of server accepts, and what it says it runs with.

We believe the engine and not the request, and what an engine does not tell us is unknown.
"""

from importlib import import_module
from typing import get_args

from servetune.common.errors import BadInput
from servetune.engines.base import Engine, Installed
from servetune.engines.catalogue import levers, likeliest
from servetune.engines.config_files import all_flags
from servetune.engines.effect import flag_changes, flag_effects
from servetune.engines.facts import Facts
from servetune.engines.fitting import too_many_devices, too_many_for_workers
from servetune.engines.models import read_model
from servetune.engines.numerics import changes_numerics
from servetune.engines.readback import profiled
from servetune.spec.model import EngineName

ENGINES: dict[str, Engine] = {
    name: import_module(f"{__name__}.{name.replace('.', '_')}").ENGINE for name in get_args(EngineName)
}


def engine_named(name: str) -> Engine:
    if name not in ENGINES:
        raise BadInput(f"there is no engine {name!r}; the engines are {', '.join(ENGINES)}")
    return ENGINES[name]


def engine_of_log(log_text: str) -> Engine | None:
    """The engine that wrote a log. Its `settings(None, log_text)` reads the rest."""
    return next((engine for engine in ENGINES.values() if engine.wrote(log_text)), None)
