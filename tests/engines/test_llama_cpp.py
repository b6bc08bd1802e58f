"""The adapter against the real server."""

import re
import subprocess
from contextlib import closing

import pytest

from servetune.engines import Installed, engine_named, engine_of_log
from servetune.engines.catalogue import catalogue
from servetune.engines.readback import fetch
from servetune.evidence.build import build_gap
from servetune.hosts import Command, LocalHost
from servetune.ledger.records.launches import Answer
from support.effects import took_effect
from support.engines import serving

ENGINE = engine_named("llama.cpp")
FLAGS = "-ctk q8_0 -ctv q8_0 -ub 100 -b 300 -np 3 -fa on --spec-type ngram-simple --no-cache-prompt --no-mmap -cram 64"


def launch(llama, folder, args):
    command = [str(llama.server), *(word.replace("{model}", str(llama.model)) for word in ENGINE.command("")[1:])]
    return serving([*command, "-t", "1", "--no-warmup", *args.split()], folder, ENGINE.measuring(Installed()).env)


@pytest.fixture(scope="module")
def tuned(llama, tmp_path_factory):
    with launch(llama, tmp_path_factory.mktemp("tuned"), f"{FLAGS} -c 1000 -a chat --api-key hunter2") as server:
        server.settings = ENGINE.settings(server.url, server.log.read_text(), "hunter2")
        yield server


def test_it_knows_its_build_and_flags(llama):
    with closing(LocalHost()) as host:
        installed = ENGINE.installed(host, Command(["nice", str(llama.server), "--port", "{port}"]))
    assert int(installed.version.split()[0]) > 1000
    assert {"-ctk", "--cache-type-k", "--no-cache-prompt", "-nkvo"} <= installed.flags
    assert "--draft-max" not in installed.flags  # its help lists it, as removed
    assert {word for lever in catalogue(ENGINE) for word in lever.args.split() if word[0] == "-"} <= installed.flags


def test_each_alias_shares_a_line_of_help_with_its_long_name(llama):
    lines = subprocess.run([llama.server, "--help"], capture_output=True, text=True, check=True).stdout.splitlines()
    groups = [set(re.split(r"[, ]+", line)) for line in lines if line.startswith("-")]
    assert [pair for pair in ENGINE.dialect.aliases.items() if not any(set(pair) <= group for group in groups)] == []


def test_flags_are_read_back(tuned):
    def effect(added):
        return took_effect(ENGINE, added.split(), [], tuned.settings, tuned.lines, port=tuned.port)

    assert effect(f"{FLAGS} -t 1").answer is Answer.YES
    assert effect("-ctk q4_0").reason == "-ctk: llama.cpp resolved cache_type_k to q8_0"
    assert [effect(flags).answer for flags in ("-ctk q4_0", "-fa off", "-ub 64", "--mlock")] == [Answer.NO] * 4
    assert tuned.settings.values["ctx_size"] == "1536"
    assert effect("-c 1000").answer is Answer.UNKNOWN


def test_a_build_without_avx2_is_a_gap_only_on_a_cpu_that_has_it(tuned):
    native = ENGINE.settings(None, "system_info: n_threads = 2 / 2 | CPU : SSE3 = 1 | AVX2 = 1 | REPACK = 1 | \n")
    older = ENGINE.settings(None, "system_info: n_threads = 1 | AVX = 1 | AVX2 = 0 | FMA = 0 | \n")

    assert tuned.settings.instructions
    assert build_gap(older.instructions, ["avx", "avx2"])
    assert not build_gap(older.instructions, ["avx"])
    assert not build_gap(native.instructions, ["avx", "avx2"])
    assert ENGINE.settings(None, "").instructions is None


def test_its_alias_is_the_model(tuned, llama):
    assert '"id": "chat"' in fetch(tuned.url, "/v1/models", "hunter2")["data"]
    assert ENGINE.serves("chat", str(llama.model), tuned.argv) is Answer.YES
    assert ENGINE.serves("chat", "other.gguf", tuned.argv) is Answer.NO


def test_the_cache_is_seen_to_be_off(tuned):
    assert tuned.settings.prefix_cache is False
    assert "hunter2" not in tuned.settings.model_dump_json()


@pytest.mark.services
@pytest.mark.parametrize(("args", "on"), [("", True), ("--no-cache-prompt", False)])
def test_a_log_alone_shows_the_cache_once_a_prompt_has_come_twice(llama, tmp_path, args, on):
    with launch(llama, tmp_path, f"-c 512 -b 32 {args}") as server:
        assert ENGINE.settings(None, server.log.read_text()).prefix_cache is None
        for _ in range(2):
            fetch(server.url, "/completion", None, {"prompt": "one " * 40, "n_predict": 1})
        if on:
            assert ENGINE.settings(server.url, "").prefix_cache is True
    log = server.log.read_text()
    assert engine_of_log(log) is ENGINE
    assert ENGINE.settings(None, log).prefix_cache is on
    assert ENGINE.settings(None, log).values["flash_attn"] == "on"


def test_an_older_build_is_not_made_to_log_every_token():
    assert "LLAMA_LOG_VERBOSITY" not in ENGINE.measuring(Installed(version="7000 (abc123)")).env
