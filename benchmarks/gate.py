"""How often the quality gate refuses honest candidates, and passes those that corrupt one reply in five.

Each run is a baseline of three launches and a candidate that is screened and then has three pairs. A reply has 16
tokens.
"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from servetune.spec.workload import Workload

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.replies import Model, refusal

BASELINES = {
    "steady": {},
    "unsteady logits": {"flags": "--unsteady 0.3"},
    "half of its replies wander": {"flags": "--unsteady 0.1", "wanders": 0.5},
    "steady, no logprobs": {"logprobs": False},
    "half wander, no logprobs": {"wanders": 0.5, "logprobs": False},
}


def refused(baseline, changes, requests, run):
    candidate = baseline | changes | {"flags": baseline.get("flags", "") + " --jitter"}
    return refusal(Model(**baseline), Model(**candidate), run, requests=requests) is not None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--requests", type=int, default=Workload().requests, help="in a round")
    parser.add_argument("--first-seed", type=int, default=1000, help="the gate was tuned on lower ones")
    parser.add_argument("--baselines", nargs="+", choices=BASELINES, default=BASELINES)
    options = parser.parse_args()
    runs, requests = range(options.first_seed, options.first_seed + options.runs), options.requests
    print("| Baseline | Honest and refused | Corrupt and passed |\n|---|--:|--:|")
    with ProcessPoolExecutor(2) as pool:
        for name in options.baselines:
            baseline = BASELINES[name]
            honest = sum(pool.map(partial(refused, baseline, {}, requests), runs))
            corrupt = len(runs) - sum(pool.map(partial(refused, baseline, {"corrupts": 0.2}, requests), runs))
            print(f"| {name} | {honest} of {len(runs)} | {corrupt} of {len(runs)} |", flush=True)
