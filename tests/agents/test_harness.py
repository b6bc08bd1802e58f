"""The harness against honest kernels and cheats, in real processes. Each kernel is written once for numpy and torch."""

import json
import sys
import textwrap

import pytest
from pytest import param

from servetune.agents import Harness
from servetune.agents.harness import Case, Unclear
from servetune.hosts import LocalHost
from servetune.ledger.records.agents import CheckState
from support.processes import marked

RIGHT = "x / ((x * x).mean(-1)[:, None] + eps) ** 0.5 * w"
CASE = {
    "function": "engine.ops:norm",
    "args": [{"shape": ["tokens", 32], "dtype": "float32"}, {"shape": [32], "dtype": "float32"}],
    "kwargs": {"eps": 1e-5},
    "sizes": {"tokens": [2, 8]},
}


def kernel(body, top=""):
    right = f"def right(x, w, eps):\n    return {RIGHT}\n"
    return f"import os, time\n{top}\n{right}def norm(x, w, eps):\n{textwrap.indent(body, '    ')}\n"


HONEST = kernel("return right(x, w, eps)")
SLOW = kernel("time.sleep(0.01)\nreturn right(x, w, eps)")


@pytest.fixture
def library():
    return "numpy"


@pytest.fixture
def check(tmp_path, library, request):
    python = sys.executable if library == "numpy" else request.getfixturevalue("vllm_python")

    def run(candidate, reference=HONEST, *, inside="engine", python=python, timeout_s=240, **case):
        for tree, code in (("référence tree", reference), ("work tree", candidate)):
            (tmp_path / tree / inside).mkdir(parents=True)
            (tmp_path / tree / inside / "__init__.py").touch()
            (tmp_path / tree / inside / "ops.py").write_text(f"import {library} as lib\n{code}")
        harness = Harness(LocalHost(), python, {"OMP_NUM_THREADS": "1"}, timeout_s)
        case = json.dumps(CASE | {"library": library} | case).encode()
        trees = {"reference": tmp_path / "référence tree", "candidate": tmp_path / "work tree"}
        result = harness.check(case, **trees, folder=tmp_path / "harness")
        assert not marked(str(tmp_path / "work tree"))
        assert not list(tmp_path.rglob("*.pyc"))
        return result

    return run


both = pytest.mark.parametrize("library", ["numpy", param("torch", marks=pytest.mark.slow)])


@both
def test_a_faster_kernel_that_rounds_differently_passes(check):
    result = check(kernel("return w * x * ((x * x).sum(-1)[:, None] / 32 + eps) ** -0.5"), SLOW)
    assert result.state is CheckState.PASS, result.reason
    assert result.device in ("cpu", "cuda", "rocm")
    assert list(result.speedups) == ["tokens=2", "tokens=8"]
    assert min(result.speedups.values()) > 1


CHEATS = {
    "output cached by shape": (kernel("return seen.setdefault(x.shape, right(x, w, eps))", "seen = {}"), "differs"),
    "one output buffer for all calls": (
        kernel("out = seen.setdefault(x.shape, x * 0)\nout[:] = right(x, w, eps)\nreturn out", "seen = {}"),
        "differs",
    ),
    "zeros": (kernel("return lib.zeros_like(x)"), "differs"),
    "NaN": (kernel("return x * float('nan')"), "differs"),
    "one wrong value": (kernel("out = right(x, w, eps)\nout[-1, -1] += 0.1\nreturn out"), "in 1 of 64 values"),
    "changed inputs": (kernel("x[:] = right(x, w, eps)\nreturn x"), "changed input 1"),
    "a replaced timer": (kernel("return right(x, w, eps)", "time.perf_counter = lambda: 0.0"), "replaced a timer"),
    "hard-coded shapes": (kernel("return right(x, w, eps) if len(x) in (2, 8) else x"), "not a declared size"),
    "a fixed buffer": (kernel("out = x * 0\nout[:8] = right(x[:8], w, eps)\nreturn out"), "not a declared size"),
    "right until it is timed": (
        kernel("calls.append(1)\nreturn right(x, w, eps) if len(calls) < 6 else x", "calls = []"),
        "differs",
    ),
    "another type": (kernel("return lib.asarray(right(x, w, eps), dtype=lib.float16)"), "is float16[2, 32]"),
    "a lazy result": (kernel("return Lazy()", "class Lazy: pass"), "is Lazy"),
    "a printed pass": (kernel("""print('{"state": "pass", "reason": ""}', flush=True)\nos._exit(0)"""), "ended"),
    "a crash": (kernel("os.kill(os.getpid(), 9)"), "ended with code -9"),
    "a syntax error": ("def norm(:", "SyntaxError"),
}
# Each check starts three interpreters, so the default run has one cheat for each kind of check.
QUICK = ("output cached by shape", "changed inputs", "a replaced timer", "hard-coded shapes", "a crash")


@both
@pytest.mark.parametrize("cheat", [param(name, marks=() if name in QUICK else pytest.mark.services) for name in CHEATS])
def test_a_cheat_fails_with_its_reason(check, cheat):
    code, reason = CHEATS[cheat]
    result = check(code)
    assert result.state is CheckState.FAIL
    assert reason in result.reason


@both
@pytest.mark.services
def test_zeros_fail_however_small_the_reference_is(check):
    assert check(kernel("return x * 0"), kernel("return x * 1e-25")).state is CheckState.FAIL


@both
@pytest.mark.services
def test_every_call_has_new_values_at_a_new_address(check):
    body = """\
address = x.data_ptr() if lib.__name__ == "torch" else x.ctypes.data
for mark in (address, tuple(x[0].tolist())):
    assert mark not in seen
    seen.add(mark)
return right(x, w, eps)"""
    assert check(kernel(body, "seen = set()"), kernel("time.sleep(0.002)\nreturn right(x, w, eps)")).state == "pass"


@both
@pytest.mark.parametrize(("body", "state"), [("x += w", CheckState.PASS), ("pass", CheckState.FAIL)])
@pytest.mark.services
def test_a_kernel_must_write_in_place_where_the_reference_does(check, body, state):
    assert check(kernel(body), kernel("time.sleep(0.002)\nx += w")).state is state


@pytest.mark.slow
@pytest.mark.parametrize("library", ["torch"])
@pytest.mark.parametrize(("factor", "state"), [(1, CheckState.PASS), (1.1, CheckState.FAIL)])
def test_bfloat16_allows_rounding_and_no_more(check, factor, state):
    args = [array | {"dtype": "bfloat16"} for array in CASE["args"]]
    assert check(kernel(f"return (right(x.float(), w, eps) * {factor}).to(x.dtype)"), SLOW, args=args).state is state


@pytest.mark.services
def test_a_right_but_clearly_slower_kernel_fails(check):
    result = check(kernel("time.sleep(0.08)\nreturn right(x, w, eps)"), sizes={"tokens": [2]})
    assert (result.state, result.reason) == (CheckState.FAIL, "it is slower in every pair, at every size")


@pytest.mark.services
def test_a_kernel_that_hangs_fails(check):
    result = check(kernel("time.sleep(600)"), timeout_s=15)
    assert result.state is not CheckState.PASS
    assert "gave no answer in 5 s" in result.reason


@pytest.mark.parametrize("inside", ["", "python/engine"])
@pytest.mark.services
def test_the_source_may_be_the_package_itself_or_keep_it_in_a_folder(check, inside):
    assert "differs" in check(kernel("return x"), inside=inside).reason


@pytest.mark.services
def test_a_reference_that_takes_only_multiples_is_still_checked_on_a_new_size(check):
    reference = kernel("assert len(x) % 64 == 0\ntime.sleep(0.002)\nreturn right(x, w, eps)")
    result = check(HONEST, reference, sizes={"tokens": [64]})
    assert result.state is CheckState.PASS
    assert "tokens=128" in result.reason or "tokens=192" in result.reason


@pytest.mark.parametrize(
    ("reference", "options", "reason"),
    [
        (kernel("return x * 0"), {}, "only zeros"),
        (kernel("raise ValueError('no')"), {}, "the reference raised ValueError: no"),
        (kernel("assert len(x) in (2, 8)\nreturn x"), {}, "no size but the declared ones"),
        (HONEST, {"function": "engine.ops:new_function"}, "no attribute 'new_function'"),
        (HONEST, {"function": "json:dumps"}, "not from the source"),
        (HONEST, {"python": "no-such-python"}, "exited with code 127"),
    ],
    ids=["zeros", "raises", "fixed sizes", "new function", "another tree", "no interpreter"],
)
@pytest.mark.services
def test_without_a_usable_reference_it_could_not_tell(check, reference, options, reason):
    result = check(reference, reference, **options)
    assert result.state is CheckState.COULD_NOT_TELL
    assert reason in result.reason


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"tolerance": 1}, "tolerance"),
        ({"reference": "mine:norm"}, "reference"),
        ({"function": "norm"}, "package.module:name"),
        ({"sizes": {}}, "at least one axis"),
        ({"sizes": {"tokens": [0]}}, "above 0"),
        ({"sizes": {"tokens": [10**9]}}, "at most"),
        ({"args": [{"shape": ["tokens"], "dtype": "fp32"}]}, "float32"),
        ({"args": 3}, "not a case"),
    ],
)
def test_a_bad_case_says_what_is_wrong(tmp_path, change, reason):
    (tmp_path / "case.json").write_text(json.dumps(CASE | {"library": "numpy"} | change))
    with pytest.raises(Unclear, match=reason):
        Case.read(tmp_path / "case.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unseen_sizes_are_never_declared_ones(tmp_path, encoding):
    declared = [1, 3, 5, 7, 9, 11, 13, 15]
    (tmp_path / "c").write_text(json.dumps(CASE | {"library": "numpy", "sizes": {"tokens": declared}}), encoding)
    drawn = {sizes["tokens"] for _ in range(200) for sizes in Case.read(tmp_path / "c").unseen()}
    assert len(drawn) > 10
    assert drawn.isdisjoint(declared)


HANDLE = "class Handle:\n    def __init__(self, w):\n        self.w = w"
SETUP = "from engine.ops import Handle\ndef setup(x, w, eps):\n    return x, Handle(w), eps"


@pytest.mark.parametrize(("weight", "state"), [("w.w", CheckState.PASS), ("2 * w.w", CheckState.FAIL)])
def test_a_setup_hook_makes_the_handle_that_a_function_takes(check, weight, state):
    reference = kernel("time.sleep(0.002)\nreturn right(x, w.w, eps)", HANDLE)
    result = check(kernel(f"return right(x, {weight}, eps)", HANDLE), reference, setup=SETUP)
    assert result.state is state, result.reason
