"""servetune beside `vllm bench sweep serve`, on one grid for real llama.cpp. Both get as many starts as it has rows.

Usage: versus_sweep.py VLLM, where VLLM is the `vllm` command of an environment that also has pandas.
Both picks are then measured again, in fresh pairs, by a loop that is neither tool.
"""

import itertools
import json
import math
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import closing, suppress
from pathlib import Path

import httpx

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from servetune.cli.demo import provision
from servetune.hosts import Command, LocalHost
from servetune.measure import Endpoint, run_round
from servetune.measure.probe import Prober
from servetune.spec.workload import Workload
from servetune.verdicts.estimates import Estimate
from support.project import Project, wait_for

GRID = {"--parallel": ["1", "4"], "--threads": ["1", "2"], "--flash-attn": ["on", "off"]}
BASELINE = [word for flag, values in GRID.items() for word in (flag, values[0])]
WORKLOAD = Workload(requests=8, concurrency=4, input_tokens=64, output_tokens=48)
PAIRS = 8
QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}


def theirs(vllm, serve, folder, host):
    """The combination with the best mean throughput, and how many rounds that took."""
    tokenizer = str(provision.checkpoint())
    combinations = [dict(zip(GRID, values, strict=True)) for values in itertools.product(*GRID.values())]
    (folder / "grid.json").write_text(json.dumps([{k[2:]: v for k, v in each.items()} for each in combinations]))
    port = str(host.free_port())
    bench = [vllm, "bench", "serve", "--host", "127.0.0.1", "--port", port, "--model", "m", "--tokenizer", tokenizer]
    bench += ["--backend", "openai-chat", "--endpoint", "/v1/chat/completions", "--ignore-eos", "--temperature", "0"]
    bench += ["--num-prompts", WORKLOAD.requests, "--max-concurrency", WORKLOAD.concurrency]
    bench += ["--random-input-len", WORKLOAD.input_tokens, "--random-output-len", WORKLOAD.output_tokens]
    # The sweep kills a server and starts the next at once, which can find the port still taken.
    serve = ["sh", "-c", 'sleep 1; exec "$@"', "sh", *serve, "--port", port]
    sweep = [vllm, "bench", "sweep", "serve", "--serve-cmd", shlex.join(serve)]
    sweep += ["--bench-cmd", shlex.join(map(str, bench)), "--after-bench-cmd", "true"]
    sweep += ["--serve-params", str(folder / "grid.json"), "--output-dir", str(folder / "sweep")]
    finished = host.run(Command(sweep, QUIET), timeout_s=7200)
    assert finished.exit_code == 0, finished.output[-2000:]
    scores = defaultdict(list)
    for summary in (folder / "sweep").rglob("summary.json"):
        for run in json.loads(summary.read_text()):
            scores[tuple(word for flag in GRID for word in (flag, run[flag[2:]]))].append(run["output_throughput"])
    return (
        list(max(scores, key=lambda flags: statistics.fmean(scores[flags]))),
        len(scores),
        sum(map(len, scores.values())),
    )


def ours(serve, model, folder):
    project = Project(folder).write(
        server={"engine": "llama.cpp", "model": model, "command": [*serve, "--port", "{port}"], "args": BASELINE},
        workload=WORKLOAD.model_dump(exclude_defaults=True),
        explore={"levers": "none", "grid": GRID},
        quality={"tokens": 8},
        budget={"keep_pct": None, "launches": math.prod(map(len, GRID.values()))},
    )
    report = json.loads(project.cli("run", project.spec, "--json").stdout)
    print(f"servetune's own figure: {report['gain_pct']}%, {report['gain_interval_pct']}")
    kept = [word for name in report["kept"] for word in name.split()]
    return BASELINE + kept, report["launches"], report["launches"]


def score(host, argv, seed, log):
    port = host.free_port()
    server, endpoint = host.start(Command([*argv, "--port", str(port)]), log), Endpoint(f"http://127.0.0.1:{port}", "m")

    def healthy():
        with suppress(httpx.TransportError):
            return httpx.get(f"{endpoint.url}/health", trust_env=False, verify=False).is_success

    try:
        wait_for(healthy)
        Prober(endpoint, WORKLOAD).warm_up(16)
        return run_round(endpoint, WORKLOAD, seed).metrics.output_tokens_per_s
    finally:
        server.stop()


def main(vllm):
    programs = provision.llama_programs()
    with tempfile.TemporaryDirectory() as top, closing(LocalHost()) as host:
        folder, model = Path(top), f"{top}/smollm2.gguf"
        subprocess.run(
            [programs / "llama-quantize", provision.weights(), model, "q8_0"], check=True, capture_output=True
        )
        # With no prefix cache, since the sweep sends each server the same prompts three times.
        serve = [
            str(programs / "llama-server"),
            "--model",
            model,
            "--host",
            "127.0.0.1",
            "--offline",
            "--no-cache-prompt",
        ]
        picks, seconds = {}, {}
        for name, tune in (
            ("servetune", lambda: ours(serve, model, folder)),
            ("sweep", lambda: theirs(vllm, serve, folder, host)),
        ):
            started = time.perf_counter()
            picks[name], launches, rounds = tune()
            seconds[name] = time.perf_counter() - started
            pick = " ".join(picks[name])
            print(f"{name}: {seconds[name]:.0f} s, {launches} launches, {rounds} rounds; picks {pick}")
        ratios = []
        for seed in range(PAIRS):
            scores = {
                name: score(host, serve + picks[name], seed, folder / "log") for name in sorted(picks, reverse=seed % 2)
            }
            ratios.append(math.log(scores["servetune"] / scores["sweep"]))
    estimate = Estimate.of(ratios)
    print(f"wall time, servetune over the sweep: {seconds['servetune'] / seconds['sweep']:.2f}")
    print(
        "servetune's pick over the sweep's: {:+.1f}% ({:+.1f}% to {:+.1f}%)".format(
            estimate.gain_pct, *estimate.interval_pct
        )
    )


if __name__ == "__main__":
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    main(*sys.argv[1:])
