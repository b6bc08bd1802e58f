"""The commands that we make for SGLang, against the argument parser of its own wheel."""

import json
import os
import subprocess
from contextlib import closing

import pytest

from servetune.common.secrets import Secrets
from servetune.engines import engine_named
from servetune.engines.catalogue import catalogue
from servetune.hosts import LocalHost
from servetune.serving.commands import CommandBuilder, baseline_config
from servetune.serving.layouts import measured_layout
from servetune.serving.nodes import Node
from servetune.spec.model import Spec
from support import REPOSITORY, program

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
ENGINE, VERSION = engine_named("sglang"), "1.0.1"


@pytest.fixture(scope="module")
def parse(vllm_python, tmp_path_factory):
    """The wheel goes beside vLLM's environment, which has most of what it imports."""
    folder = tmp_path_factory.mktemp("sglang")
    install = [program("uv"), "pip", "install", "--quiet", "--python", vllm_python, "--no-deps", "--target", folder]
    subprocess.run([*install, f"sglang=={VERSION}", "meteorjson>=3.13,<4"], check=True)
    argv = [vllm_python, "-P", REPOSITORY / "tests/support/sglang_parser.py"]
    env = os.environ | ENGINE.quiet_env | {"PYTHONPATH": str(folder), "HF_HUB_OFFLINE": "1"}

    def run(commands):
        done = subprocess.run(argv, input=json.dumps(commands), env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    return run


def workers(folder, layout, args=""):
    """The arguments of each SGLang process of the layout."""
    server = {"engine": "sglang", "model": "m", "args": args}
    spec = Spec.model_validate({"server": server, "layout": layout, "hosts": [{"devices": [0]}, {"devices": [1]}]})
    with closing(LocalHost()) as host:
        commands, others = CommandBuilder(spec, folder, Secrets()), [Node(host, {})] * ("nodes" in layout)
        processes = measured_layout(commands, baseline_config(spec), None, host, folder, others)
    argvs = [list(each.command.argv) for each in processes if each.name != "router"]
    return [argv[argv.index("sglang.launch_server") + 1 :] for argv in argvs]


def test_it_reads_the_roles_and_the_nodes_as_we_mean_them(parse, tmp_path):
    roles = workers(tmp_path, {"prefill": {"args": "--tp 2"}, "decode": {"replicas": 1}, "router": "sglang-router"})
    nodes = workers(tmp_path, {"nodes": 2, "addresses": ["127.0.0.1"] * 2}, "--tp 2")

    prefill, decode, second, first, misspelt = parse([*roles, *nodes, [*nodes[0], "--node-ranks", "1"]])

    assert (prefill["disaggregation_mode"], decode["disaggregation_mode"]) == ("prefill", "decode")
    assert (prefill["tp_size"], decode["tp_size"]) == (2, 1)
    assert str(prefill["disaggregation_bootstrap_port"]) in roles[0]
    assert [(each["nnodes"], each["node_rank"]) for each in (first, second)] == [(2, 0), (2, 1)]
    assert first["dist_init_addr"] == second["dist_init_addr"]
    assert first["dist_init_addr"].startswith("127.0.0.1:")
    assert "unrecognized arguments" in misspelt


def test_it_takes_every_lever_for_its_version(parse):
    sizes = {"concurrency": 16, "twice_concurrency": 32, "cores": 8, "tp": 8, "devices": 8}
    current = [lever for lever in catalogue(ENGINE) if lever.applies(lever.needs, VERSION)]
    candidates = [each for lever in current for each in lever.candidates(ENGINE, set(), sizes)]

    results = parse([["--model-path", "m", *each.change.args] for each in candidates])

    assert len(results) > 50
    assert {each.name: said for each, said in zip(candidates, results, strict=True) if isinstance(said, str)} == {}


def test_it_reads_each_alias_as_its_long_name(parse):
    def both(name):
        return [["--model-path", "m", name], ["--model-path", "m", name, "2"]]

    aliases = ENGINE.dialect.aliases
    results = iter(parse([words for pair in aliases.items() for name in pair for words in both(name)]))

    for alias in aliases:
        short, long = ([each for each in (next(results), next(results)) if isinstance(each, dict)] for _ in range(2))
        assert short == long != [], alias
