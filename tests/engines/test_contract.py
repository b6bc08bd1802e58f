"""What every engine promises."""

import sys
from contextlib import closing

import pytest

from servetune.common.errors import BadInput
from servetune.common.flags import parse_flags
from servetune.engines import ENGINES, Installed, engine_named, engine_of_log
from servetune.evidence.logs import RULES
from servetune.hosts import Command, LocalHost
from servetune.ledger.records.launches import Answer
from servetune.ledger.records.readback import Settings
from support.effects import took_effect
from support.fake import fake_server

every_engine = pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)
real_engines = pytest.mark.parametrize(
    "engine", [e for e in ENGINES.values() if e.name != "custom"], ids=lambda e: e.name
)


@pytest.fixture(scope="module")
def host():
    with closing(LocalHost()) as local:
        yield local


@pytest.fixture(scope="module")
def stranger():
    with fake_server() as url:
        yield url


def test_an_unknown_name_lists_the_engines():
    with pytest.raises(BadInput, match=r"'tgi'.*llama\.cpp"):
        engine_named("tgi")


@every_engine
def test_it_is_found_by_name_and_keeps_quiet(engine):
    assert engine_named(engine.name) is engine
    assert engine.quiet_env["DO_NOT_TRACK"] == "1"
    assert engine.extra_args_variable.startswith("EXTRA_")


@every_engine
def test_its_log_patterns_are_for_rules_that_exist(engine):
    assert set(engine.log_patterns) <= {rule.name for rule in RULES}


@real_engines
def test_an_alias_leads_straight_to_a_long_name(engine):
    for name in engine.dialect.aliases.values():
        assert name.startswith("--")
        assert name not in engine.dialect.aliases


@real_engines
def test_its_command_takes_the_model_and_binds_loopback(engine):
    command = engine.command("python3")
    values = {flag.name: flag.values for flag in parse_flags(command)}
    assert (values["--host"], values["--port"]) == (("127.0.0.1",), ("{port}",))
    assert "{model}" in command
    assert engine.program(command)
    assert engine.cache_off_flags
    assert not {*engine.cache_off_flags, *engine.measuring(Installed()).args} & {*command}


@every_engine
def test_a_missing_program_is_unknown(engine, host, tmp_path):
    command = engine.command("python3") or ["server"]
    assert engine.installed(host, Command([str(tmp_path / command[0]), *command[1:]])) == Installed()


@every_engine
def test_a_wrapper_is_never_run_to_ask_its_version(engine, host, tmp_path):
    ran = tmp_path / "ran"
    assert engine.installed(host, Command([sys.executable, "-c", f"open({str(ran)!r}, 'w')"])) == Installed()
    assert not ran.exists()


@every_engine
def test_a_silent_or_foreign_server_tells_nothing(engine, stranger):
    with fake_server() as gone:
        pass
    for url in (None, gone, stranger):
        assert engine.settings(url, "\x00\ufffd server_args=( with config: non-default args: {") == Settings()
    assert engine.cache_counters(stranger) is None
    assert engine.devices([]) is None


def test_a_foreign_log_has_no_engine():
    assert engine_of_log("listening on http://127.0.0.1:1\n") is None


@every_engine
def test_nothing_known_is_unknown(engine):
    assert took_effect(engine, ["--a", "1"], ["--b"], Settings(), [], port=1).answer is Answer.UNKNOWN


@every_engine
@pytest.mark.parametrize(
    ("name", "model", "args", "answer"),
    [
        ("Qwen/Qwen3-8B", "Qwen/Qwen3-8B", [], "yes"),
        ("qwen3-8b", "Qwen/Qwen3-8B", [], "yes"),
        ("/models/Qwen/Qwen3-8B/", "Qwen/Qwen3-8B", [], "yes"),
        ("/hub/models--Qwen--Qwen3-8B/snapshots/9c925d", "Qwen/Qwen3-8B", [], "yes"),
        ("modèle un.gguf", "/my models/modèle un.gguf", [], "yes"),
        ("big", "/m/big-00001-of-00003.gguf", [], "yes"),
        ("chat", "Qwen/Qwen3-8B", ["--model", "Qwen/Qwen3-8B", "--served-model-name", "chat", "other"], "yes"),
        ("chat", "Qwen/Qwen3-8B", ["serve", "Qwen/Qwen3-8B", "--alias=other,chat"], "yes"),
        ("chat", "Qwen/Qwen3-8B", ["--model", "meta/Llama-3", "--served-model-name", "chat"], "no"),
        ("chat", "Qwen/Qwen3-8B", ["--served-model-name", "chat"], "unknown"),
        ("Qwen/Qwen3-8B-FP8", "Qwen/Qwen3-8B", [], "no"),
        ("meta/Llama-3", "Qwen/Qwen3-8B", ["--model", "Qwen/Qwen3-8B"], "no"),
        ("/mnt/Qwen3-8B", "Qwen/Qwen3-8B", [], "unknown"),
        ("default", "Qwen/Qwen3-8B", [], "unknown"),
        ("anything", "", [], "unknown"),
    ],
)
def test_the_served_name_is_judged_against_the_spec(engine, name, model, args, answer):
    assert engine.serves(name, model, ["server", *args]) == answer
