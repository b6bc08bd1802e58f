"""All trace readers together against `json.load` alone: time and peak memory, each in a process of its own.

    python benchmarks/traces.py [--mb 300]

Each trace is laid out as Kineto writes it. `eager` is a GPU trace with stacks and shapes, `graphs` is graph replays
without stacks, which is nearly all kernels, and `cpu` is operators alone.
"""

import argparse
import gzip
import json
import random
import shutil
import subprocess
import sys
import tempfile
from itertools import count
from pathlib import Path

KERNELS = [
    (f"void at::native::kernel_{n}<{'c10::BFloat16, std::array<char*, 3ul>, ' * (n % 5)}>", n) for n in range(16)
]
OPERATORS = ["to", "add", "pow", "mean", "rsqrt", "mul", "view", "mm"]
READERS = {
    "json.load": "import gzip, json\nread = lambda p: json.load((gzip.open if p.suffix == '.gz' else open)(p, 'rt'))",
    "readers": "from servetune.evidence.trace import read_trace\nread = lambda p: read_trace(p).classes[0].hot",
}
# VmHWM, because ru_maxrss starts at the parent's.
MEASURE = """
import pathlib, re, sys, time
start = time.perf_counter(), time.process_time()
result = read(pathlib.Path(sys.argv[1]))
print(time.perf_counter() - start[0], time.process_time() - start[1])
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


def span(category, name, ts, dur, args, pid=278, tid=278):
    return (
        f'  {{\n    "ph": "X", "cat": "{category}", "name": "{name}", "pid": {pid}, "tid": {tid},\n'
        f'    "ts": {ts:.3f}, "dur": {dur:.3f},\n    "args": {{\n      {json.dumps(args)[1:-1]}\n    }}\n  }}'
    )


def step(kind, number, ids, chance):
    start = now = 7_781_111_985_100 + number * 50_000
    batch, launch = 1 << number % 6, next(ids)
    if kind == "graphs":
        yield span("cuda_runtime", "hipGraphLaunch", now + 1, 9, {"cid": 70, "correlation": launch})
    for index in range(36 * len(KERNELS)):
        now += 60
        name, size = KERNELS[index % len(KERNELS)]
        if kind == "eager":
            for depth in range(6):
                frame = (
                    f"vllm/layers/layer_{size}.py({depth}): forward" if depth < 4 else f"torch/_ops.py({depth}): call"
                )
                args = {"Python parent id": launch, "Python id": next(ids), "Ev Idx": next(ids)}
                yield span("python_function", frame, now + depth, 55 - 2 * depth, args)
            launch = next(ids)
            yield span("cuda_runtime", "hipLaunchKernel", now + 20, 4, {"External id": launch, "correlation": launch})
        if kind != "graphs":
            args = {"External id": next(ids), "Record function id": 0, "Concrete Inputs": ["", "", "1"]}
            args |= {"Input type": ["c10::BFloat16", "c10::BFloat16", "Scalar"], "Input Strides": [[4096, 1], [1], []]}
            args |= {"Input Dims": [[batch, 4096], [4096], []], "Ev Idx": next(ids)}
            operator = "_C::attention" if size == 15 else f"aten::{OPERATORS[size % len(OPERATORS)]}"
            yield span("cpu_op", operator, now + 10, chance.uniform(20, 30), args)
            yield span("cpu_op", "aten::empty", now + 11, chance.uniform(1, 3), args)
        if kind != "cpu":
            args = {"device": 5, "stream": 3, "correlation": launch, "kind": "Dispatch Kernel"}
            args |= {"grid": [batch, 1, 1], "block": [256, 1, 1]}
            yield span("kernel", name, now + 9000, chance.uniform(1, 2) * (1 + size), args, pid=5, tid=3)
            flow = {"ph": "f", "id": launch, "pid": 5, "tid": 3, "ts": now + 9000.5, "cat": "ac2g", "name": "ac2g"}
            yield f"  {json.dumps(flow)}"
    yield span("user_annotation", f"step[DECODE bs={batch}]", start, now + 100 - start, {"External id": next(ids)})


def write(path, kind, megabytes):
    ids, chance = count(1), random.Random(0)
    with path.open("w") as file:
        file.write('{\n  "schemaVersion": 1,\n  "deviceProperties": [{"id": 0}, {"id": 1}],\n  "traceEvents": [\n')
        for number in count():
            file.write(",\n" * bool(number) + ",\n".join(step(kind, number, ids, chance)))
            if file.tell() >= megabytes * 1e6:
                break
        file.write('\n  ],\n  "traceName": "generated"\n}')


def measure(reader, path):
    """Wall seconds, CPU seconds and peak MB. The times leave imports out; the memory has them."""
    output = subprocess.check_output([sys.executable, "-c", READERS[reader] + MEASURE, path], text=True)
    wall, cpu, peak_kb = map(float, output.split())
    return wall, cpu, peak_kb / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--mb", type=float, default=300)
    size = parser.parse_args().mb
    print("Targets at 300 MB: time 0.6 and memory 0.4 of json.load's, and growth near 10.")
    print(f"{'trace':<11}{'MB':>5}{'json s':>8}{'ours s':>8}{'time':>6}{'cpu':>6}", end="")
    print(f"{'json MB':>9}{'ours MB':>9}{'memory':>8}{'growth':>8}")
    for name in ("eager", "eager.gz", "graphs", "cpu"):
        tenth = None
        for megabytes in (size / 10, size):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "trace.json")
                write(path, name.removesuffix(".gz"), megabytes)
                if name.endswith(".gz"):
                    with path.open("rb") as plain, gzip.open(path := path.with_suffix(".gz"), "wb", 1) as packed:
                        shutil.copyfileobj(plain, packed)
                theirs, ours = measure("json.load", path), measure("readers", path)
            time, cpu, memory = (mine / other for mine, other in zip(ours, theirs, strict=True))
            growth = f"{ours[1] / tenth[1]:8.1f}" if tenth else ""
            print(f"{name:<11}{megabytes:5.0f}{theirs[0]:8.2f}{ours[0]:8.2f}{time:6.2f}{cpu:6.2f}", end="")
            print(f"{theirs[2]:9.0f}{ours[2]:9.0f}{memory:8.2f}{growth}", flush=True)
            tenth = ours


if __name__ == "__main__":
    main()
