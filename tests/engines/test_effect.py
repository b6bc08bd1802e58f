import shlex
import sys

import pytest

from servetune.engines import engine_named, flag_changes
from servetune.ledger.records.launches import Answer
from servetune.ledger.records.readback import Settings
from support.effects import took_effect
from support.engines import serving
from support.fake import FAKE_COMMAND

CUSTOM, LLAMA = engine_named("custom"), engine_named("llama.cpp")
FAKE = shlex.join(FAKE_COMMAND)


def answer(added="", removed="", values=None, lines=(), engine=CUSTOM):
    lines = [shlex.split(line) for line in lines]
    settings = Settings(values=values or {})
    return took_effect(engine, shlex.split(added), shlex.split(removed), settings, lines, port=8000).answer


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f'exec {FAKE} --port "$2"', "no"),
        (f'{FAKE} --port "$2"; true', "no"),
        (f'{FAKE} --port "$2" --speed 1; true', "no"),
        (f'{FAKE} "$@"; true', "unknown"),
        (f'exec {FAKE} "$@" --child detached', "unknown"),
    ],
    ids=["exec", "child", "own value", "forwards", "forwards and forks"],
)
def test_a_flag_that_a_shell_wrapper_drops_took_no_effect(tmp_path, body, expected):
    (tmp_path / "wrap.sh").write_text(body)
    with serving(["sh", tmp_path / "wrap.sh", "--port", "{port}", "--speed", "2"], tmp_path) as server:
        effect = took_effect(CUSTOM, ["--speed", "2"], [], Settings(), server.lines, port=server.port)
    assert effect.answer == expected
    assert "--speed" in effect.reason


def test_a_flag_that_a_python_wrapper_drops_took_no_effect(tmp_path):
    code = f"import subprocess, sys; subprocess.run({FAKE_COMMAND} + sys.argv[1:3])"
    with serving([sys.executable, "-c", code, "--port", "{port}", "--speed", "2"], tmp_path) as server:
        assert took_effect(CUSTOM, ["--speed", "2"], [], Settings(), server.lines, port=server.port).answer == "no"


@pytest.mark.parametrize(("comment", "expected"), [("", "no"), ("os.environ['EXTRA_LLAMA_ARGS']", "unknown")])
def test_a_missing_flag_is_unknown_if_the_server_may_read_the_variable_itself(tmp_path, comment, expected):
    source = f"import runpy; runpy.run_path({FAKE_COMMAND[-1]!r}, run_name='__main__')  # {comment}"
    (tmp_path / "own.py").write_text(source)
    with serving(["sh", "-c", f'{sys.executable} "$0" --port $PORT', tmp_path / "own.py"], tmp_path) as server:
        effect = took_effect(
            LLAMA, ["-t", "1"], [], Settings(), server.lines, port=server.port, script_host=server.host
        )
    assert effect.answer == expected


@pytest.mark.parametrize(
    "lines",
    [
        ["'my-server: master on 8000'"],
        ["sh wrap.sh --port 8000 --fast", "VLLM::APIServer"],
        ["server --port 8000 --fast", "worker --rank 1"],
        ["router --port 8000", "server --port 8001 --fast"],
        ["server --port 8000 --config made-by-the-wrapper.yaml"],
    ],
)
def test_a_flag_that_may_have_arrived_is_no_proof_of_a_drop(lines):
    assert answer("--fast", lines=lines) is Answer.UNKNOWN


@pytest.mark.parametrize(
    ("asked", "resolved", "expected"),
    [
        ("--x 0.80", "0.8", "yes"),
        ("--x=0.8", "0.800000011920929", "yes"),
        ("--x half", "torch.float16", "yes"),
        ("--x 1 2 4", "[1, 2, 4]", "yes"),
        ("--x flash_attn", "FLASH_ATTN", "yes"),
        ("--x", "true", "yes"),
        ("--no-x", "false", "yes"),
        ("--x 1 --x 2", "2", "yes"),
        ("--x", "false", "no"),
        ("--no-x", "true", "no"),
        ("--x 64", "48", "no"),
        ("--x triton", "aiter", "no"),
        ("--x", "null", "unknown"),
        ("--x auto", "aiter", "unknown"),
        ("--x -1", "16", "unknown"),
        ("--x 0", "8192", "unknown"),
        ("--x 8k", "8000", "unknown"),
        ("--x fp8", "fp8_e4m3", "unknown"),
        ("--x ./a", "/home/a", "unknown"),
        ("--x hunter2", "[redacted]", "unknown"),
    ],
)
def test_values_are_compared_as_engines_normalise_them(asked, resolved, expected):
    assert answer(asked, values={"x": resolved}) == expected


def test_json_is_compared_field_by_field():
    values = {"x.method": "mtp", "x.n": "1", "x.more": "2"}
    assert answer("""--x '{"n": 1.0, "method": "mtp"}'""", values=values) is Answer.YES
    assert answer("""--x '{"n": 1, "other": 3}'""", values=values) is Answer.UNKNOWN
    assert answer("--x.method mtp", values=values) is Answer.YES


def test_one_unknown_flag_leaves_the_whole_unknown_but_any_no_is_no():
    values = {"a": "true", "b": "false"}
    assert answer("--a", values=values) is Answer.YES
    assert answer("--a --c", values=values) is Answer.UNKNOWN
    assert answer("--a --c --b", values=values) is Answer.NO
    assert answer(values=values) is Answer.UNKNOWN


def test_a_removed_flag_is_judged_by_the_settings_and_the_command_line():
    assert answer(removed="--off", values={"off": "false"}) is Answer.YES
    assert answer(removed="--off", values={"off": "true"}) is Answer.NO
    assert answer(removed="--n 4", values={"n": "4"}) is Answer.UNKNOWN
    assert answer(removed="--n", lines=["server --port 8000 --n 4"]) is Answer.NO
    assert answer(removed="--mlock", lines=["llama-server --port 8000"], engine=LLAMA) is Answer.YES
    assert answer("-t 2", "--threads 1", {"threads": "2"}, engine=LLAMA) is Answer.YES


def test_a_wrapper_that_overrides_a_flag_after_it():
    assert answer("--poll 0", lines=["llama-server --port 8000 --poll 0 --poll 50"], engine=LLAMA) is Answer.NO


def test_the_changes_between_two_configurations():
    before, after = ["-t", "1", "-ub", "32", "--mlock", "--mmap"], ["--threads=1", "-ub", "64", "--no-mmap"]
    assert flag_changes(LLAMA.dialect, before, after) == (["-ub", "64", "--no-mmap"], ["--mlock"])
