"""Whole sessions on several processes."""

import difflib
import random
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from support import program
from support.fake import FAKE_COMMAND, FAKE_ROUTER, FAKE_SERVER
from support.project import row, wait_for
from support.repositories import write


@pytest.mark.slow
def test_replicas_are_kept_undivided_on_a_cpu_and_an_idle_one_is_found(project):
    variants = [
        {"name": "four", "layout": {"replicas": 4}},
        {"name": "idle", "layout": {"replicas": 2, "policy": "first"}},
    ]
    report = project.write(
        "--slots 1 --counts",
        layout={"router": FAKE_ROUTER},
        workload={"output_tokens": 16},
        explore={"variants": variants},
    ).run()

    assert report.kept == ["four"], report.reason
    assert "replica-2 got no traffic" in row(report, "idle").reason
    four = next(launch for launch in project.launches() if launch.label == "four")
    assert (four.traffic.answer, four.devices, len(four.processes)) == ("yes", 1, 5)
    assert report.command.endswith("launch.sh")
    assert not project.survivors()


@pytest.mark.services
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("router", ["vllm-router", pytest.param("sglang-router", marks=pytest.mark.slow)])
def test_real_llama_replicas_behind_a_real_router(project, llama, router):
    model, quantize = project.folder / "q8.gguf", llama.server.with_name("llama-quantize")
    subprocess.run([quantize, llama.model, model, "q8_0"], check=True, capture_output=True)
    command = [str(llama.server), "-m", "{model}", "--host", "127.0.0.1", "--port", "{port}", "--offline"]
    variants = [
        {"name": "two", "layout": {"replicas": 2, "policy": "round_robin"}, "args": "-b 512"},
        {"name": "by load", "layout": {"replicas": 2, "policy": "power_of_two"}},
    ]
    report = project.write(
        "-t 1 -c 2048 --api-key sk-0123456789abcdef",
        server={"engine": "llama.cpp", "model": str(model), "command": command},
        layout={"router": [program(router)]},
        workload={"requests": 8, "concurrency": 2, "output_tokens": 4},
        explore={"levers": "none", "variants": variants},
        budget={"launches": 6},
    ).run()

    routed = {launch.label: launch for launch in reversed(project.launches()) if launch.candidates}
    assert routed.keys() >= {"two", "by load"}, report.reason
    assert (routed["two"].fault, routed["two"].traffic.answer, routed["two"].effect.answer) == (None, "yes", "yes")
    assert routed["by load"].traffic
    assert "sk-0123456789abcdef" not in "".join(launch.model_dump_json() for launch in project.launches())
    assert not project.survivors()


def ours(process, name):
    """The processes beneath a servetune that run this program."""
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.Error):
            found += [child] * any(word.endswith(name) for word in child.cmdline())
    return found


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_session_under_random_kills_scores_no_broken_launch_and_leaves_nothing(project):
    chance, killed = random.Random(17), set()
    variants = {f"v{number}": f"--label {number}" for number in range(12)}
    project.write("--counts", variants, layout={"replicas": 2, "router": FAKE_ROUTER}, budget={"launches": 200})
    process = project.start("run", project.spec, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    wait_for(lambda: len(project.starts()) > 8, 240)  # A session without a baseline would end.

    for name in chance.sample(["fake_server.py", "fake_router.py"] * 4, 8):
        target = chance.choice(wait_for(lambda: ours(process, name), 240, 0.05))  # noqa: B023
        time.sleep(chance.uniform(0, 0.6))
        launch = project.launches()[-1]
        with suppress(psutil.NoSuchProcess):
            if launch.candidates:  # The baseline failing again and again would end the session.
                target.kill()
                killed.add(launch.id)
        wait_for(lambda: project.launches()[-1].id != launch.id, 240, 0.3)  # noqa: B023
    wait_for(lambda: ours(process, "fake_router.py"), 240, 0.05)
    process.kill()
    wait_for(lambda: not project.survivors(), every=0.2)

    hit = [launch for launch in project.launches() if launch.id in killed]
    aborted = [launch for launch in hit if launch.failure]
    print(f"{len(killed)} launches were hit, and {len(aborted)} aborted: {sorted({each.failure for each in aborted})}")
    assert aborted
    assert all(launch.score is None and launch.failure.startswith(("replica-", "the router")) for launch in aborted)
    # A kill may come after the last request, when the launch is whole.
    assert all(not launch.metrics.errors and launch.metrics.scored == 4 for launch in hit if launch.finished)


@pytest.mark.slow
def test_a_patch_reaches_both_nodes_of_a_server(project):
    server = FAKE_SERVER.read_text()
    write(project.folder, {"source/server.py": server})
    patched = server.replace("random.lognormvariate(0, flags.noise)", "3")
    diff = difflib.unified_diff(server.splitlines(True), patched.splitlines(True), "a/server.py", "b/server.py")
    write(project.folder, {"quick.patch": "".join(diff)})
    command = [*FAKE_COMMAND[:-1], "{source}/server.py", "--port", "{port}", "--token-ms", "12"]
    report = project.write(
        server={"engine": "sglang", "command": command, "source": "source"},
        layout={"nodes": 2},
        hosts=[{"devices": [0]}, {"devices": [1]}],
        explore={"levers": "none"},
        patches={"paths": ["quick.patch"]},
    ).run()

    assert report.kept == ["quick"], report.reason
    launch = next(each for each in project.launches() if each.candidates)
    assert [process.name for process in launch.processes] == ["node-2", "node-1"]
    assert all(Path(process.argv[3]).read_text() == patched for process in launch.processes)
    assert {each.host for each in project.launches()} == {"local:0"}
    assert not project.survivors()
