"""Runs examples/llama-capacity.toml on real llama.cpp, and has guidellm check the rate that it reports.

On the tuned server, guidellm should meet the limit at 0.8 of that rate and miss it at 1.3. Its own search for the
highest load is timed beside one launch of ours. It needs a quiet machine.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
import numpy as np
from with_guidellm import Guidellm, run_of

import servetune
from servetune.cli.demo import provision
from servetune.hosts import Command, LocalHost
from servetune.spec.files import load_spec

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
MOST_LOADS = 15


def session(folder: Path) -> dict:
    """The report of the folder's session, which is run unless it has been."""
    programs, saved = provision.llama_programs(), folder / "report.json"
    os.environ["PATH"] = f"{programs}{os.pathsep}{os.environ['PATH']}"
    if not saved.exists():
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("llama-capacity.toml", "help-desk-prompts.jsonl"):
            if not (folder / name).exists():
                shutil.copy(EXAMPLES / name, folder)
        quantize = [programs / "llama-quantize", provision.weights(), folder / "model.gguf", "Q8_0"]
        subprocess.run(quantize, check=True, capture_output=True)
        argv = [sys.executable, "-m", "servetune", "run", "llama-capacity.toml", "--json"]
        saved.write_bytes(subprocess.run(argv, cwd=folder, check=True, stdout=subprocess.PIPE).stdout)
    return json.loads(saved.read_text())


@contextlib.contextmanager
def tuned_server(report: dict, log: Path) -> Iterator[str]:
    with contextlib.closing(LocalHost()) as host:
        port = host.free_port()
        process = host.start(Command(["sh", f"{report['folder']}/launch.sh"], {"PORT": str(port)}), log)
        while process.exit_code() is None:
            with contextlib.suppress(httpx.HTTPError):
                if httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success:
                    break
            time.sleep(0.2)
        else:
            sys.exit(f"the tuned server did not start; see {log}")
        yield f"http://127.0.0.1:{port}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the session; a spec or a finished session in it is used again")
    parser.add_argument("--guidellm", required=True, help="the path of that program, in a venv of its own")
    parser.add_argument("--requests", type=int, default=200, help="in each of guidellm's two checks")
    parser.add_argument("--no-search", action="store_true", help="leaves out guidellm's own search")
    flags = parser.parse_args()
    report = session(folder := flags.folder.absolute())
    spec, rate = load_spec(folder / "llama-capacity.toml"), report["capacity"]["tuned_per_s"]
    first_s = servetune.read_session(workspace=folder / ".servetune").launches["seconds"].iloc[0]
    print(f"servetune: {report['capacity']['baseline_per_s']:.2f} to {rate:.2f} requests/s, keeping {report['kept']}")
    print(f"  {first_s:.0f} s for the first capacity; {report['minutes']:.1f} min for {report['launches']} launches")
    limit_ms = spec.limits.latency_p90_ms
    with tuned_server(report, folder / "tuned.log") as url:
        guidellm = Guidellm(flags.guidellm, url, "model.gguf")
        for seed, share in enumerate((0.8, 1.3), 1000):
            load = {"rate": share * rate, "requests": flags.requests}
            run = guidellm.at_rate(spec.workload.model_copy(update=load), seed)
            p90 = np.percentile(run.latencies_ms, 90)
            verdict = "meets" if p90 <= limit_ms and not run.failed else "misses"
            print(f"guidellm at {share} of it: p90 {p90:,.0f} ms, {run.failed} failed: {verdict} {limit_ms:,.0f} ms")
            print(f"  it sent {(len(run.sent_s) - 1) / np.ptp(run.sent_s):.2f} requests/s", flush=True)
        if not flags.no_search:
            profile, slo = {"kind": "goodput", "target_attainment": 0.9}, {"e2el_ms": limit_ms}
            metrics = {"kind": "generative", "slo": slo}
            loads, seconds = guidellm.run(spec.workload, 2000, profile, MOST_LOADS, metrics=metrics)
            held = [run for run in map(run_of, loads) if np.percentile(run.latencies_ms, 90) <= limit_ms]
            spans = (np.max(run.sent_s + np.divide(run.latencies_ms, 1000)) - min(run.sent_s) for run in held)
            best = max((len(run.sent_s) / span for run, span in zip(held, spans, strict=True)), default=0)
            print(f"guidellm's search by concurrency: {best:.2f} requests/s, in {len(loads)} loads and {seconds:.0f} s")


if __name__ == "__main__":
    main()
