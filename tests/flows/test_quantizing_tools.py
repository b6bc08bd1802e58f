"""The manual's recipes for other weights, with the real tools."""

import json
import os
import re
import subprocess
import sys
import tomllib

import pytest

from servetune.cli.demo import provision
from support import REPOSITORY, program
from support.project import row
from support.repositories import write

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]
CAPITALS = """import sys, httpx
known = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Germany": "Berlin", "Spain": "Madrid"}
def reply(country):
    body = {"model": sys.argv[2], "prompt": f"The capital of {country} is", "max_tokens": 4, "temperature": 0}
    return httpx.post(f"{sys.argv[1]}/v1/completions", json=body, trust_env=False, timeout=300).json()["choices"][0]
print(sum(city in reply(country)["text"] for country, city in known.items()) / len(known))"""


def test_llm_compressors_weights_are_served_by_vllm_and_gated(project, vllm_python):
    if not (tool := os.environ.get("SERVETUNE_TEST_LLM_COMPRESSOR")):
        pytest.skip("SERVETUNE_TEST_LLM_COMPRESSOR names no environment that has llmcompressor")
    model = str(provision.checkpoint())
    env = {"VLLM_CPU_KVCACHE_SPACE": "1"}
    (project.folder / "capitals.py").write_text(CAPITALS)
    report = project.write(
        "--enforce-eager --dtype float32 --max-model-len 1024",
        server={"engine": "vllm", "model": model, "python": vllm_python, "command": None, "env": env},
        workload={"requests": 4, "concurrency": 2, "input_tokens": 64, "output_tokens": 16},
        explore={"levers": "none"},
        quantize={"schemes": ["W8A8"], "llm_compressor": tool},
        quality={"command": [sys.executable, "capitals.py", "{url}", "{model}"], "tolerance": 0.25},
        budget={"launches": 4},
    ).run()

    baseline, *others = project.launches()
    served = [each for each in others if each.candidates == ("W8A8",)]
    print(row(report, "W8A8"), [(each.candidates, each.score, each.eval_score) for each in (baseline, *others)])
    assert baseline.eval_score >= 0.6
    assert served
    assert all(each.finished and each.metrics.scored == 4 for each in served), row(report, "W8A8").reason
    assert "W8A8" not in report.kept or any(each.eval_score for each in served)
    (config,) = project.workspace.folder.glob("cache/artifacts/*/W8A8/config.json")
    assert json.loads(config.read_text())["quantization_config"]["quant_method"] == "compressed-tensors"
    assert str(config.parent) in served[0].processes[0].argv


def test_the_manuals_lm_eval_script_scores_a_real_server(project, llama, monkeypatch):
    section = (REPOSITORY / "docs/artifacts.md").read_text().partition("### With lm-eval")[2]
    script, keys = (re.search(rf"```{kind}\n(.*?)```", section, re.S)[1] for kind in ("sh", "toml"))
    venv = project.folder / "venv"
    subprocess.run([program("uv"), "venv", "--quiet", "--python", sys.executable, venv], check=True)
    subprocess.run([program("uv"), "pip", "install", "--quiet", "--python", venv, "lm_eval[api]==0.4.13"], check=True)
    monkeypatch.setenv("PATH", f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}")
    # A folder with the data set's name is read in its place, so the questions are easy and nothing is downloaded.
    sums = "".join(json.dumps({"question": f"What is {n} + 1?", "answer": f"#### {n + 1}"}) + "\n" for n in range(1, 9))
    splits = [{"split": name, "path": "sums.jsonl"} for name in ("train", "test")]
    card = f"---\nconfigs: {json.dumps([{'config_name': 'main', 'data_files': splits}])}\n---\n"
    write(project.folder, {"gsm8k.sh": script, "openai/gsm8k/README.md": card, "openai/gsm8k/sums.jsonl": sums})
    command = [str(llama.server), "-m", "{model}", "--host", "127.0.0.1", "--port", "{port}", "--offline"]
    project.write(
        "-c 2048 -t 1",
        server={"engine": "llama.cpp", "model": str(llama.model), "command": command},
        workload={"requests": 1, "concurrency": 1, "output_tokens": 4},
        explore={"levers": "none"},
        **tomllib.loads(keys),
    ).run()

    assert project.launches()[0].eval_score > 0.3
