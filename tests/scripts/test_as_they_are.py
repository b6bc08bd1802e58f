"""Scripts that know nothing of servetune, run on a real host against an engine that prints what it was given."""

import json
import os
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from servetune.candidates.variants import Config
from servetune.cli.specs import plan
from servetune.common.errors import BadInput, LaunchError, SessionFailed
from servetune.common.secrets import Secrets
from servetune.hosts import LocalHost
from servetune.ledger.records.candidates import Change
from servetune.report.script import launch_script
from servetune.serving.commands import CommandBuilder
from servetune.serving.conditions import agreed, observe
from servetune.serving.scripts import engine_start, prepare_spec_script, script_notes, server_command, with_change
from servetune.spec.model import Spec
from support.repositories import write

ENGINE = f"""#!{sys.executable} -IS
import json, os, sys
print("SEEN", json.dumps({{"argv": sys.argv, "env": dict(os.environ), "pid": os.getpid()}}), flush=True)
"""
JSON = '{"method": "ngram", "note": "two words"}'
OURS = Config(args=("--max-num-seqs", "64", "--speculative-config", JSON), env={"KNOB": "ours"})
FLAGS = "m --port 8000 --max-num-seqs 8 --dtype half"
STYLES = {
    "plain": f"export KNOB=theirs\nvllm serve {FLAGS}",
    "nohup": f"KNOB=theirs nohup vllm serve {FLAGS} >/no/such/log 2>&1 &\necho $! >after",
    "tee": "vllm serve m \\\n  --port=8000 \\\n  --max_num_seqs=8 --dtype half 2>&1 | tee /no/such/log &\nwait",
    "array": f'A=(vllm serve)\nA+=({FLAGS})\nif [ -n "${{NO:-}}" ]; then A+=(--no); fi\nexec "${{A[@]}}" "$@"',
    "function": f"up() {{ vllm serve {FLAGS} & }}\nmain() {{ up; touch after; }}\nmain &\nsleep 1",
    "helper": f'bg() {{ "$@" & }}\nbg true\nbg vllm serve {FLAGS}',
    "eval": f'CMD="KNOB=theirs vllm serve {FLAGS}"\neval "$CMD >/no/such/log &"',
    "bash -c": f'nohup bash -c "cd / && exec vllm serve {FLAGS}" &',
    "string": 'OPTS="--max-num-seqs 8 --dtype half"\nRUN="vllm serve m"\n$RUN --port 1 $OPTS || touch after',
    "source": '. "$(dirname "$0")/lib/up.sh"\nup',
    "child": 'HERE=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)\nbash "$HERE/lib/go.sh" half &',
    "venv": f"source venv/bin/activate\n(env KNOB=theirs timeout 60 vllm serve {FLAGS} &)",
    "branches": f'case "$(uname)" in Plan9) vllm serve other ;; *) true && vllm serve {FLAGS} & ;; esac',
    "loop and trap": f"trap 'touch after' EXIT\nwhile true; do vllm serve {FLAGS}; touch after; done",
    "posix": f"#!/bin/sh\n# démarrage\nBIN=$(command -v vllm)\n$BIN serve m >/dev/null {FLAGS[2:]} &",
    "fixed port": f"export KNOB=theirs\nvllm serve {FLAGS} $EXTRA_VLLM_ARGS",
}
BESIDE = {
    "lib/up.sh": f"up() {{\n  vllm serve {FLAGS} &\n}}\n",
    "lib/go.sh": 'vllm serve m --port 8000 --max-num-seqs 8 --dtype "$1"\n',
    "venv/pyvenv.cfg": "",
    "venv/bin/activate": "export VIRTUAL_ENV=venv\n",
}


@pytest.fixture
def host(tmp_path, monkeypatch):
    tools = write(tmp_path / "tools", {"vllm": ENGINE, "pip": f"#!/bin/sh\necho $1 >{tmp_path}/installed\n"})
    for tool in tools.iterdir():
        tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tools}:{os.environ['PATH']}")
    with closing(LocalHost()) as host:
        yield host


@pytest.fixture
def commands_for(tmp_path):
    def make(text, **server):
        folder, secrets = write(tmp_path / "my scripts", {"serve.sh": text + "\n", **BESIDE}), Secrets()
        server = {"engine": "vllm", "model": "m", "script": str(folder / "serve.sh"), **server}
        spec = Spec.model_validate({"server": server})
        return CommandBuilder(spec, folder, secrets, script=prepare_spec_script(spec, tmp_path / "ws/script", secrets))

    return make


def seen_in(output):
    assert output.count("SEEN ") == 1, output
    return json.loads(output.partition("SEEN ")[2].splitlines()[0])


def launched(host, commands, config=OURS):
    command = commands.measured(config, None, host, "8123", None)[0]
    return seen_in(host.run(commands.unsealed(command), 30).output)


@pytest.mark.parametrize("style", STYLES)
def test_our_change_reaches_the_engine_and_nothing_runs_after_it(host, commands_for, style):
    commands = commands_for(STYLES[style] + "\ntouch after")

    seen = launched(host, commands)

    measuring = "--enable-prompt-tokens-details"
    assert seen["argv"][1:] == ["serve", "m", "--dtype", "half", *OURS.args, measuring, "--port", "8123"]
    assert seen["env"]["KNOB"] == "ours"
    assert not list(commands.script.root.rglob("after"))
    assert (commands.home / "serve.sh").read_text() == STYLES[style] + "\ntouch after\n"


@pytest.mark.parametrize("style", ["plain", "array", "string", "eval", "bash -c", "tee", "function"])
def test_the_smallest_edit_gives_the_same_change_for_good(host, tmp_path, style):
    text = STYLES[style].replace(">/no/such/log", "").replace("/no/such/log", "log").replace("sleep 1", "")
    script = write(tmp_path, {"serve.sh": text}) / "serve.sh"

    script.write_text(with_change(text, engine_start(script, {}), Change(args=OURS.args, env={"NEW": "a b"})))

    seen = seen_in(subprocess.run(["bash", script], cwd=tmp_path, capture_output=True, text=True).stdout)
    assert [word for word in seen["argv"][3:] if "8000" not in word and word not in ("--port", "1")] == [
        *("--max-num-seqs", "64", "--dtype", "half", "--speculative-config", JSON)
    ]
    assert seen["env"]["NEW"] == "a b"


def test_reading_resolves_what_it_can_and_keeps_the_rest(tmp_path):
    text = """: "${NAME:?}"
N=$((${GPUS:-2} * 2))
[[ $N -gt 2 ]] && export WIDE=1 || export NARROW=1
docker run -d --gpus all -e WIDE -e A=b vllm/vllm-openai:v1 --model "org/$NAME" -tp $N --seed $(date +%s)
"""
    start = engine_start(write(tmp_path, {"s.sh": text}) / "s.sh", {})

    assert (start.engine, start.line, start.image, start.demands) == ("vllm", 4, "vllm/vllm-openai:v1", ("NAME",))
    assert start.args == ("--model", "org/${NAME}", "-tp", "4", "--seed", "$(date +%s)")
    assert (start.env, text[slice(*start.span)]) == ({"WIDE": "1", "A": "b"}, text.splitlines()[3])


def test_an_unknown_image_is_known_by_its_port(tmp_path):
    text = "docker run -d --rm -p 80:80 me/server:1 --port 80\ncurl --port 1\n"

    start = engine_start(write(tmp_path, {"s.sh": text}) / "s.sh", {})

    assert (start.engine, start.image, start.args) == ("custom", "me/server:1", ("--port", "80"))


def test_a_switch_replaces_its_opposite_and_a_variable_can_be_removed(host, commands_for):
    commands = commands_for("export GONE=1\nvllm serve --port 80 org/m --no-async-scheduling -tp 2 --config c.yaml")

    seen = launched(
        host, commands, Config(args=("--async-scheduling", "--tensor-parallel-size=1"), unset_env=("GONE",))
    )

    assert seen["argv"][2:7] == ["org/m", "--config", "c.yaml", "--async-scheduling", "--tensor-parallel-size=1"]
    assert "GONE" not in seen["env"]


def test_harmful_commands_are_listed_and_run_only_if_their_kind_is_allowed(host, commands_for, tmp_path, capsys):
    (precious := tmp_path / "precious").touch()
    text = f"""set -e
run() {{ "$@"; }}
run pip install x
sleep 9 & kill $!
rm -f {precious}
run vllm serve m
rm -f later"""
    launched(host, commands := commands_for(text))

    assert (precious.exists(), (tmp_path / "installed").exists()) == (True, False)
    listed = [(each.kind, each.line) for each in commands.script.plan.harmful]
    assert listed == [("install", 3), ("kill", 4), ("delete", 5)]

    launched(host, commands_for(text, script_allow=["install"]))

    assert (precious.exists(), (tmp_path / "installed").exists()) == (True, True)

    write(commands.home, {"spec.toml": '[server]\nengine = "vllm"\nmodel = "m"\nscript = "serve.sh"\n'})
    plan(commands.home / "spec.toml", commands.home / ".servetune", json=False)
    said = capsys.readouterr().out
    assert "serve.sh:6 starts the engine" in said and "Skipped: serve.sh:3 (install): run pip install x" in said


def test_a_script_under_the_contract_runs_whole_but_its_export_loses(host, commands_for, tmp_path):
    commands = commands_for(
        'pip install x\nexport KNOB=theirs\nvllm serve m --port "$PORT" $EXTRA_VLLM_ARGS\ntouch after'
    )

    assert launched(host, commands)["env"]["KNOB"] == "ours"
    assert (tmp_path / "installed").exists() and (commands.script.root / "after").exists()


def test_a_helper_with_a_fixed_port_is_not_taken_for_the_engine(commands_for):
    commands = commands_for("./cache --port 6379 &\npython server.py $EXTRA_ARGS", engine="custom")

    assert (commands.script.plan.intercepted, commands.script.takes_flags) == (False, True)


def test_what_no_change_can_reach_is_said_before_a_launch(commands_for, tmp_path):
    write(tmp_path / "elsewhere", {"up.sh": "\nvllm serve m\n"})

    with pytest.raises(BadInput, match=r"up\.sh:2 starts the engine"):
        commands_for(f"bash {tmp_path}/elsewhere/up.sh")
    with pytest.raises(BadInput, match=r"serve\.sh:1 would install"):
        commands_for("bash -c 'pip install x && vllm serve m'")
    assert "no flag can reach" in script_notes(commands_for("tmux new -d 'vllm serve m'").script)[1][0]


def test_a_variant_that_would_remove_a_flag_of_the_script_is_warned_of(tmp_path, capsys):
    spec = """server = { engine = "vllm", model = "m", script = "serve.sh", args = "--enable-lora" }
explore = { levers = "none", grid = { --enforce-eager = false, --enable-lora = false } }"""
    write(tmp_path, {"serve.sh": "vllm serve m --enforce_eager\n", "spec.toml": spec})

    plan(tmp_path / "spec.toml", tmp_path / "workspace", json=True)

    [warning] = json.loads(capsys.readouterr().out)["warnings"]
    assert "cannot remove --enforce-eager, which the launch script sets" in warning


def test_a_script_that_ends_before_its_engine_fails_the_launch(host, commands_for):
    commands = commands_for("exit 0\nvllm serve m")

    done = host.run(commands.measured(OURS, None, host, "1", None)[0], 30)

    assert (done.exit_code, "before it started the engine" in done.output) == (1, True)


def test_demanded_variables_come_from_the_spec_and_the_scripts_own_settings_are_seen(host, commands_for):
    text = 'check_env_vars() { :; }\ncheck_env_vars TP\nexport A=1\nvllm serve "$1" -tp $TP --max-num-seqs 8'
    commands = commands_for(text, args="--tensor-parallel-size 2", script_args="other")

    assert launched(host, commands, Config())["argv"][2:5] == ["other", "-tp", "2"]
    assert commands.in_force(OURS) == Config(args=("other", "-tp", "2", *OURS.args), env={"A": "1", "KNOB": "ours"})


def test_launch_sh_becomes_the_engine_that_was_measured_with_its_key(host, commands_for, tmp_path):
    commands = commands_for(f"nohup vllm serve {FLAGS} --api-key hunter2hunter2 >log &")
    text = launch_script(commands.deployment(OURS, None, host, tmp_path / "launch"))
    env = {**os.environ, "PORT": "8123", "API_KEY": "hunter2hunter2"}

    with subprocess.Popen(["sh", "-c", text], env=env, stdout=subprocess.PIPE, text=True) as process:
        seen = seen_in(process.communicate()[0])

    assert seen["argv"] == [word for word in launched(host, commands)["argv"] if "details" not in word]
    assert (seen["pid"], commands.api_key(OURS), "hunter2" in text) == (process.pid, "hunter2hunter2", False)


def test_a_program_in_the_source_is_run_from_its_patched_copy(host, commands_for, tmp_path):
    write(tmp_path / "my scripts", {"src/server.py": "raise SystemExit('unpatched')\n"})
    patched = write(tmp_path / "patched", {"server.py": ENGINE})
    commands = commands_for(f"{sys.executable} src/server.py --port 8000", engine="custom")

    launch = server_command(
        commands.script, host, tmp_path, port=1, model="m", source=str(patched), original=commands.home / "src"
    )

    assert seen_in(host.run(launch.command, 30).output)["argv"] == [str(patched / "server.py"), "--port", "1"]


def test_a_container_gets_our_change_and_is_removed(host, commands_for, tmp_path):
    calls = tmp_path / "calls"
    write(tmp_path / "tools", {"docker": f'#!/bin/sh\necho "$KNOB $*" >>{calls}\n[ $1 = rm ] || exec sleep 60\n'})
    (tmp_path / "tools/docker").chmod(0o755)
    commands = commands_for(
        "docker rm -f mine\ndocker run -dit --name mine --restart always -p 80:8000 -e KNOB=theirs --ipc host \\\n"
        "  vllm/vllm-openai --model m --max-num-seqs 8"
    )

    process = host.start(commands.measured(OURS, None, host, "8123", None)[0], tmp_path / "log")
    while process.alive() and not (calls.exists() and calls.read_text()):
        time.sleep(0.02)
    process.stop()

    run, removal = calls.read_text().splitlines()
    name = removal.split()[-1]
    assert run.startswith(f"ours run --name {name} --ipc host --publish 127.0.0.1:8123:8123 --rm ")
    assert "--env=KNOB vllm/vllm-openai --model m --max-num-seqs 64" in run and run.endswith("--port 8123")
    assert removal == f"ours rm --force {name}"
    with pytest.raises(LaunchError, match=r"container that serve\.sh:2 starts"):
        commands.measured(Config(patches=("p",)), None, host, "1", None)


def test_the_first_releases_conditions_hold_for_a_script_with_a_secret(host, commands_for):
    text = "vllm serve m --port $PORT --api-key hunter2hunter2 $EXTRA_VLLM_ARGS"
    commands, released = commands_for(text), "83081d3e13ef12e3"  # the digest that it gave
    now = observe(commands, Config(), None, host)
    files = now.files | {str(Path("/ws/script", released, "serve.sh")): "0123"}
    recorded = now.model_copy(update={"script": released, "files": files})

    assert agreed([(host, now)], recorded, commands.script) == recorded

    commands = commands_for(text + " --seed 1")
    with pytest.raises(SessionFailed, match="engine build changed"):
        agreed([(host, observe(commands, Config(), None, host))], recorded, commands.script)
