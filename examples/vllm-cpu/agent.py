#!/usr/bin/env python3
"""agent.py HANDOFF: a kernel agent that replays one model-written answer, with no LLM.

Run in a worktree that holds the vllm package, it puts kernel/add_norm.c in front of `fused_add_rms_norm`, and declares
a harness case. Asked again, it changes nothing, which ends the target.
"""

import ast
import json
import re
import shutil
import sys
from pathlib import Path

FUNCTION = "fused_add_rms_norm"
OPS = Path("vllm/ir/ops")
SMOLLM2_WIDTH = 576
FAST_PATH = """\
    if add_norm.supports(x, x_residual, weight, variance_size):
        return add_norm.run(x, x_residual, weight, epsilon)
"""


def with_fast_path(source: str) -> str | None:
    """The module with the kernel tried first, or None if its function is not the one that the kernel was made for."""
    body = ast.parse(source).body
    function = next((node for node in body if isinstance(node, ast.FunctionDef) and node.name == FUNCTION), None)
    arguments = [argument.arg for argument in function.args.args] if function else []
    if not function or arguments != ["x", "x_residual", "weight", "epsilon", "variance_size"]:
        return None
    lines = source.splitlines(keepends=True)
    lines.insert(function.body[1 if ast.get_docstring(function) else 0].lineno - 1, FAST_PATH)
    imports = [node for node in body if isinstance(node, ast.Import | ast.ImportFrom)]
    lines.insert(imports[-1].end_lineno, "from . import add_norm\n")
    return "".join(lines)


def harness_case(handoff: str) -> dict:
    """A case at the width that the trace shows for the norm, whose weight is its only input with one axis."""
    shapes = "\n".join(line for line in handoff.splitlines() if "shapes" in line)
    found = re.search(r"\[\d+, ?(\d+)\].*\[\1\]", shapes)
    width = int(found[1]) if found else SMOLLM2_WIDTH
    rows = {"shape": ["tokens", width], "dtype": "float32"}
    return {
        "function": f"vllm.ir.ops.layernorm:{FUNCTION}",
        "library": "torch",
        "args": [rows, rows, {"shape": [width], "dtype": "float32"}, 1e-5],
        "sizes": {"tokens": [1, 4, 64, 512]},
    }


def main(handoff: Path) -> str:
    places = json.loads(handoff.with_suffix(".json").read_text(encoding="utf-8"))
    module = OPS / "layernorm.py"
    if places["attempt"] > 1 or (OPS / "add_norm.py").exists():
        return "My one kernel has been tried, so I change nothing."
    patched = with_fast_path(module.read_text(encoding="utf-8")) if module.is_file() else None
    if patched is None:
        return f"{module} has no {FUNCTION} as vLLM 0.32 has it, so I change nothing."
    module.unlink()  # It may be a hard link to the installed file.
    module.write_text(patched, encoding="utf-8")
    for name in ("add_norm.c", "add_norm.py"):
        shutil.copyfile(Path(__file__).with_name("kernel") / name, OPS / name)
    Path(places["case"]).write_text(json.dumps(harness_case(handoff.read_text(encoding="utf-8"))), encoding="utf-8")
    return f"The target is {places['target'] or 'the whole source'}. I put a C kernel in front of {FUNCTION}."


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print(main(Path(sys.argv[1])))
