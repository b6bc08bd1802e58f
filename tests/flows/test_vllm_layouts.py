"""Real vLLM on the CPU, as several processes. It listens on every interface, so each session has only loopback."""

import json
import subprocess

import pytest

from servetune.cli.demo import provision
from support import program
from support.project import SERVETUNE, Project, row

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]
SMALL = "--dtype float32 --max-model-len 1024 --max-num-seqs 4"


def session(folder, python, flags, **tables):
    """Measures the baseline and a broken variant of it. Returns the baseline's launch."""
    model = str(provision.checkpoint())
    env = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
    project = Project(folder).write(
        f"{SMALL} {flags}",
        {"broken": ["--hf-overrides", '{"rms_norm_eps":30.0}']},
        server={"engine": "vllm", "model": model, "python": python, "command": None, "env": env},
        workload={"requests": 4, "concurrency": 2, "input_tokens": 300, "output_tokens": 8},
        explore={"levers": "none"},
        budget={"launches": 2},
        **tables,
    )
    isolated = [program("unshare"), "--net", "sh", "-c", '"$0" link set lo up && exec "$@"', program("ip")]
    done = subprocess.run([*isolated, *SERVETUNE, "run", project.spec], cwd=folder, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr[-4000:]
    report, baseline = project.report(), project.launches()[0]
    print(f"{baseline.score:.1f} tokens/s; {baseline.seconds:.0f} s a launch; {row(report, 'broken').reason}")
    assert (baseline.fault, baseline.metrics.scored, baseline.metrics.errors) == (None, 4, 0)
    assert row(report, "broken").verdict == "refused"
    assert "quality gate" in row(report, "broken").reason
    assert project.survivors() == []
    return baseline


def test_one_server_across_two_nodes_is_measured_and_gated(tmp_path, vllm_python):
    # Under --enforce-eager, the buffer between the stages is never made.
    flags = """--pipeline-parallel-size 2 -cc '{"mode":2,"backend":"eager"}'"""
    layout, hosts = {"nodes": 2, "addresses": ["127.0.0.1"] * 2}, [{"devices": [0]}, {"devices": [1]}]

    baseline = session(tmp_path, vllm_python, flags, layout=layout, hosts=hosts)

    assert {each.name: "--headless" in each.argv for each in baseline.processes} == {"node-1": False, "node-2": True}


def test_prefill_and_decode_behind_the_router_are_measured_and_gated(tmp_path, vllm_python):
    # With NIXL's telemetry off, vLLM fails each request when it reads that transfer's counters.
    files = {"kv_connector": "ExampleConnector", "kv_connector_extra_config": {"shared_storage_path": f"{tmp_path}/kv"}}
    layout = {"router": [program("vllm-router")]} | {
        role: {"args": ["--kv-transfer-config", json.dumps(files | {"kv_role": kind})]}
        for role, kind in (("prefill", "kv_producer"), ("decode", "kv_consumer"))
    }

    baseline = session(tmp_path, vllm_python, "--enforce-eager", layout=layout)

    assert [each.name for each in baseline.processes] == ["prefill-1", "decode-1", "router"]
    assert baseline.traffic.answer == "yes", baseline.traffic
