"""Engines: what each kind of server accepts, and what it says it runs with.

We believe the engine and not the request, and what an engine does not tell us is unknown.
"""

from servetune.engines.base import Answer, CacheCounters, Engine, Installed, Settings
from servetune.engines.catalogue import Facts, levers, model_traits, too_many_devices
from servetune.engines.custom import Custom
from servetune.engines.effect import Effect, flag_changes, took_effect
from servetune.engines.jit import JitHome, cached_files, compiled_since, home_jit_caches
from servetune.engines.llama_cpp import LlamaCpp
from servetune.engines.profiler import profiled
from servetune.engines.sglang import Sglang
from servetune.engines.vllm import Vllm
from servetune.errors import BadInput

ENGINES: dict[str, Engine] = {engine.name: engine for engine in (LlamaCpp(), Vllm(), Sglang(), Custom())}


def engine_named(name: str) -> Engine:
    if name not in ENGINES:
        raise BadInput(f"there is no engine {name!r}; the engines are {', '.join(ENGINES)}")
    return ENGINES[name]


def engine_of_log(log_text: str) -> Engine | None:
    """The engine that wrote a log. Its `settings(None, log_text)` reads the rest."""
    return next((engine for engine in ENGINES.values() if engine.wrote(log_text)), None)


__all__ = [
    "ENGINES",
    "Answer",
    "CacheCounters",
    "Effect",
    "Engine",
    "Facts",
    "Installed",
    "JitHome",
    "Settings",
    "cached_files",
    "compiled_since",
    "engine_named",
    "engine_of_log",
    "flag_changes",
    "home_jit_caches",
    "levers",
    "model_traits",
    "profiled",
    "too_many_devices",
    "took_effect",
]
