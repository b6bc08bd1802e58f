"""examples/vllm-cpu as a whole session on real vLLM."""

import json
import shutil

import pytest

from servetune.cli.demo import provision
from support import REPOSITORY
from support.project import row

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]


def test_the_example_goes_through_all_five_phases(project, vllm_python):
    example = REPOSITORY / "examples" / "vllm-cpu"
    shutil.copytree(example, project.folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))
    spec = project.spec.read_text().replace('".venv/bin/python"', json.dumps(vllm_python))
    project.spec.write_text(spec.replace(provision.MODEL, str(provision.checkpoint())))

    report = project.run()

    folder, launches = project.workspace.session_folder(report.session), project.launches()
    print((folder / "report.md").read_text())
    assert [phase.status for phase in report.phases] == ["done"] * 5
    assert "--no-enable-prefix-caching" in (folder / "script.diff").read_text()
    assert launches[0].metrics.cached_tokens > 0
    handoff = (folder / "agents/kernel-1.1/agent/handoff.md").read_text()
    assert all(each in handoff for each in ("onednn_mm", "--dtype float32", "float[2, 49152]", "BF16[1536, 576]"))
    assert row(report, "kernel-1.1").verdict == "kept"
    assert "onednn_mm" not in report.gaps[0].subject
    assert any(launch.proof and launch.proof.ran for launch in launches)
    assert project.survivors() == []
