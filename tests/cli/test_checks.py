"""The commands that need no session, and the input that is refused before one starts."""

import json
import sys

import pytest

from servetune.cli import main
from support import sample
from support.deployment import TUNING, deploy, tuned
from support.project import Project
from support.repositories import write


@pytest.fixture
def servetune(tmp_path, monkeypatch, capfd):
    """Runs a command in this process, and gives its exit code, its JSON and its error output."""

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["servetune", *map(str, args), "--json"])
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capfd.readouterr()
        return ended.value.code, json.loads(out) if out else None, err

    monkeypatch.chdir(tmp_path)
    return run


def test_inspect_tells_each_kind_by_its_content(servetune):
    export = sample("aiperf/agentx_kimi27_mi355x_conc1")
    code, requests, _ = servetune("inspect", export, "--against", export)
    _, log, _ = servetune("inspect", sample("server_logs/sglang_qwen35_radix_off.log"))
    _, trace, _ = servetune("inspect", sample("kineto/tracelens_sglang_qwen3_30b_a3b_mi300_DECODE.trace.json.gz"))

    assert (code, requests["kind"], requests["scored"], requests["errors"]) == (0, "requests", 195, 0)
    figures = [requests[key] for key in ("output_tokens_per_s", "ttft_p50_ms", "interactivity_p50")]
    assert figures == pytest.approx([60.126, 2148.04, 50.114], rel=1e-4)
    assert all(each["interval_pct"][0] < each["change_pct"] == 0 for each in requests["against"]["changes"])
    assert (log["kind"], log["engine"], log["prefix_cache"]) == ("log", "sglang", False)
    (step,) = trace["classes"]
    assert [step[key] for key in ("phase", "steps", "kernels", "graphed_kernels")] == ["decode", 1, 778, 772]
    assert step["hot"][0]["share"] == pytest.approx(0.3622, abs=1e-4)


def test_check_patch_exits_0_only_for_one_that_applies(servetune, tmp_path):
    fast = TUNING.replace("--boost 1", "--boost 2")
    patches = {
        "applies": tuned(TUNING, fast),
        "already_applied": tuned(fast, TUNING),
        "stale": tuned(fast, fast + "more\n"),
        "malformed": "no diff\n",
        "unsafe": tuned(TUNING, fast).replace("/tuning", "/../tuning"),
    }
    deploy(Project(tmp_path), patches)
    write(tmp_path / "orphan", {".git": "gitdir: ../gone\n", "tuning.txt": TUNING})

    for state in patches:
        code, found, _ = servetune("check-patch", f"patches/{state}", "--source", ".")
        assert (code, found["state"]) == (int(state != "applies"), state)
    code, found, _ = servetune("check-patch", "patches/applies", "--source", "orphan")
    assert (code, found["state"]) == (1, "unchecked")
    assert "not a git repository" in found["detail"]


@pytest.mark.parametrize(
    ("torch", "accelerator", "expected"),
    [
        ("raise SystemExit(0)", "cpu", (1, "import_failed")),
        ("", "cpu", (0, "ok")),
        ("", "ROCm", (1, "wrong_build")),
    ],
)
def test_doctor_exits_0_only_for_a_torch_that_can_serve(servetune, tmp_path, torch, accelerator, expected):
    cpu_build = "__version__ = '2.9.0+cpu'\nclass version: hip = cuda = None\nclass cuda: device_count = int\n"
    python = f'#!/bin/sh\nPYTHONPATH={tmp_path}/site exec {sys.executable} -S "$@"\n'
    write(tmp_path, {"site/torch.py": torch or cpu_build, "bin/python": python})
    (tmp_path / "bin/python").chmod(0o755)

    code, found, _ = servetune("doctor", "--python", "bin/python", "--accelerator", accelerator)

    assert (code, found["torch"]["state"]) == expected


@pytest.mark.parametrize(
    "args",
    [
        ("inspect", "absent"),
        ("inspect", "spec.toml", "--against", "absent"),
        ("check-patch", "absent", "--source", "."),
        ("check-patch", "spec.toml", "--source", "absent"),
        ("doctor", "--python", "./absent"),
    ],
)
def test_a_missing_file_is_one_line_and_exit_2(servetune, tmp_path, args):
    Project(tmp_path).write()

    code, document, error = servetune(*args)

    assert (code, document, len(error.splitlines())) == (2, None, 1)


@pytest.mark.parametrize("dry_run", [(), ("--dry-run",)])
@pytest.mark.parametrize(
    ("key", "tables"),
    [
        ("patches.paths", {"server": {"source": "."}, "patches": {"paths": "absent"}}),
        ("server.script", {"server": {"command": None, "script": "absent"}}),
        ("source", {"server": {"source": "absent"}}),
        ("source", {"server": {"source": "package:absent"}}),
        ("workload", {"workload": {"trace": "absent"}}),
    ],
)
def test_what_a_spec_names_is_checked_before_a_session_exists(servetune, tmp_path, key, tables, dry_run):
    Project(tmp_path).write(**tables)

    code, document, error = servetune("run", "spec.toml", *dry_run)

    assert (code, document, len(error.splitlines())) == (2, None, 1)
    assert key in error
    assert "absent" in error
    assert [path.name for path in tmp_path.iterdir()] == ["spec.toml"]


def test_a_dry_run_finds_a_missing_agent(servetune, tmp_path):
    Project(tmp_path).write(server={"source": "."}, kernel={"agent": ["no-such-agent", "{handoff}"]})

    code, _, error = servetune("run", "spec.toml", "--dry-run")

    assert code == 2
    assert "no-such-agent was not found" in error
