"""The adapter against a real vLLM."""

import os
import shlex
import sys
from contextlib import closing
from pathlib import Path

import pytest

from servetune.cli.demo.provision import MODEL
from servetune.common.flags import parse_flags
from servetune.engines import Installed, engine_named, engine_of_log, profiled
from servetune.engines.catalogue import catalogue
from servetune.engines.readback import fetch
from servetune.hosts import Command, LocalHost
from servetune.ledger.records.launches import Answer
from support.effects import took_effect
from support.engines import serving

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
ENGINE = engine_named("vllm")


@pytest.fixture
def command(vllm_python):
    return [word.replace("{model}", MODEL) for word in ENGINE.command(vllm_python)]


def test_it_accepts_every_lever_and_alias(command):
    with closing(LocalHost()) as host:
        installed = ENGINE.installed(host, Command(command, ENGINE.quiet_env))
    ours = {flag.name.partition(".")[0] for lever in catalogue(ENGINE) for flag in parse_flags(shlex.split(lever.args))}
    assert installed.version[0].isdigit()
    assert {*ours, *ENGINE.dialect.aliases, *ENGINE.dialect.aliases.values()} - installed.flags == set()


def test_settings_counters_and_profiler(command, tmp_path):
    flags = ["--enforce-eager", "--max-model-len", "1024", "--max-num-seqs", "4", "--block-size", "32"]
    measuring, profiling = ENGINE.measuring(Installed()), ENGINE.profiling(str(tmp_path / "my traces"), Installed())
    argv = [*command, *flags, "--async-scheduling", "--api-key", "hunter2", *measuring.args, *profiling.args]
    env = {**ENGINE.quiet_env, **measuring.env, "VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CACHE_ROOT": str(tmp_path)}
    # In a venv that uv made, /server_info runs uv to list the packages, and fails without it.
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with serving(argv, tmp_path, env, timeout_s=600) as server:
        settings = ENGINE.settings(server.url, "", "hunter2")
        body = {"model": MODEL, "prompt": "one " * 100, "max_tokens": 2}
        fetch(server.url, "/v1/completions", "hunter2", body)
        with profiled(server.url, "hunter2"):
            reply = fetch(server.url, "/v1/completions", "hunter2", body)
        counters = ENGINE.cache_counters(server.url, "hunter2")

    def effect(added):
        return took_effect(ENGINE, added, [], settings, server.lines, port=server.port).answer

    assert effect(flags) is Answer.YES
    assert effect(["--async-scheduling"]) is Answer.NO  # vLLM takes the flag on a CPU, and then turns it off
    assert "hunter2" not in settings.model_dump_json()
    assert 0 < counters.cached == int(reply["usage.prompt_tokens_details.cached_tokens"]) < counters.total
    assert list((tmp_path / "my traces").glob("*.trace.json.gz"))
    logged = engine_of_log(log := server.log.read_text()).settings(None, log)
    assert (logged.prefix_cache, logged.version) == (settings.prefix_cache, settings.version) != (None, None)
