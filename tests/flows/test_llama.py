"""A short session on real llama.cpp, which also holds the quality gate to its calibration."""

import subprocess

import pytest

from support.project import row

pytestmark = pytest.mark.services


def quantized(llama, folder, scheme):
    model = folder / f"smollm2-{scheme}.gguf"
    subprocess.run(
        [llama.server.with_name("llama-quantize"), llama.model, model, scheme], check=True, capture_output=True
    )
    return model


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_gate_passes_a_q8_cache_and_other_batch_sizes_and_refuses_q2_weights(project, llama):
    command = [str(llama.server), "--host", "127.0.0.1", "--port", "{port}", "--offline", "-t", "1"]
    harmless = {"q8 cache": "-ctk q8_0 -ctv q8_0", "small batches": "-b 32 -ub 16", "two slots": "-np 2"}
    report = project.write(
        f"-m {quantized(llama, project.folder, 'q8_0')}",
        harmless | {"q2": f"-m {quantized(llama, project.folder, 'q2_k')} --alias smollm2-q8_0.gguf"},
        server={"engine": "llama.cpp", "model": "smollm2-q8_0.gguf", "command": command},
        workload={"requests": 16, "input_tokens": 64, "output_tokens": 32},
        quality={"tokens": None},
        explore={"levers": "none"},
        budget={"launches": 14, "keep_pct": 1},
    ).run()

    assert {launch.label for launch in project.launches() if launch.finished} >= {*harmless, "q2"}, report.reason
    assert {launch.label for launch in project.launches() if launch.refusal} == {"q2"}
    assert "quality gate" in row(report, "q2").reason


def test_a_real_session_passes_a_harmless_flag_and_refuses_a_broken_model(project, llama):
    model = quantized(llama, project.folder, "q8_0")
    command = [str(llama.server), "-m", "{model}", "--host", "127.0.0.1", "--port", "{port}", "--offline"]
    report = project.write(
        "-t 1 --no-cache-prompt",
        {
            "q8 cache": "-ctk q8_0 -ctv q8_0",
            "twin": "--cache-type-v=q8_0 --cache-type-k q8_0",
            "broken": "--rope-freq-base 500",
        },
        server={"engine": "llama.cpp", "model": str(model), "command": command},
        workload={
            "kind": "agentic",
            "conversations": 1,
            "turns": 2,
            "input_tokens": 48,
            "turn_tokens": 8,
            "output_tokens": 4,
        },
        quality={"tokens": 8},
        explore={"levers": "none"},
        budget={"launches": 6},
    ).run()

    baseline, *_ = launches = project.launches()
    assert report.status == "complete", report.reason
    assert baseline.metrics.cached_tokens > 40
    assert baseline.engine_version
    harmless = next(launch for launch in launches if launch.label == "q8 cache")
    assert (harmless.refusal, harmless.effect.answer) == (None, "yes")
    assert row(report, "twin").verdict == "skipped"
    assert row(report, "broken").verdict == "refused"
    assert "quality gate" in row(report, "broken").reason
