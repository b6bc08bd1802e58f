"""The one preparation step that every launch through a script shares: copy it, and patch the copy if need be."""

import difflib
import hashlib
import os
import re
import shlex
import tempfile
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path

from servetune.engines.scripts.settings import mentions, patch_yaml
from servetune.engines.scripts.shell import patch_shell
from servetune.engines.scripts.siblings import LIMIT_MB, YAML, Siblings, is_shell
from servetune.errors import BadInput
from servetune.records import Record, digest
from servetune.text import printable, read_bytes, read_text

EXTRA_ARGS = {
    "llama.cpp": "EXTRA_LLAMA_ARGS",
    "vllm": "EXTRA_VLLM_ARGS",
    "sglang": "EXTRA_SGLANG_ARGS",
    "custom": "EXTRA_ARGS",
}
_LIBRARY = "benchmark_lib.sh"


class Contract(StrEnum):
    FOREGROUND = "foreground"
    """The script starts the server, and nothing else."""
    MAGPIE = "magpie"
    """Run phases. The server phase detaches the server, writes its pid and exits 0."""


class Unrecognised(Record):
    """A line that seems to turn the prefix cache off or to cap the context, and was left as it is."""

    file: str
    line: int
    text: str


class PreparedScript(Record):
    root: Path
    """The folder of the session's copy. The other paths are relative to it."""
    script: str
    cwd: str
    inferencex: str | None
    """What stands in for $INFERENCEX_PATH."""
    interpreter: list[str]
    contract: Contract
    agentic: bool
    extra_args_variable: str
    reads_extra_args: bool
    """False: no flag can reach the server, so only variants of the environment can take effect."""
    digest: str
    """Of the content of the copy, wherever it lies."""
    diff: str
    unrecognised: list[Unrecognised]
    linked: list[str]
    """Siblings too large to copy. They are not patched, and a remote host has them only at the same paths."""


def prepare_script(
    script: Path, folder: Path, *, engine: str, agentic: bool, env: Mapping[str, str] | None = None
) -> PreparedScript:
    """Copies a script and its siblings to `folder/<digest>`. `env` is the spec's, which may set INFERENCEX_PATH."""
    script, folder = script.resolve(), folder.resolve()
    text = read_text(script, limit_mb=LIMIT_MB, errors="surrogateescape")
    if not text.strip() or "\0" in text:
        raise BadInput(f"{script}: this is not a script; to start a program, name it in server.command")
    siblings = Siblings(folder)
    inferencex = _inferencex(script, text, {**os.environ, **(env or {})})
    runs = script
    if inferencex and _LIBRARY in text and not script.is_relative_to(inferencex):
        # Magpie lays its scripts over InferenceX's before every run, and starts them there.
        runs = inferencex / "benchmarks" / script.name
        siblings.overlay[runs.parent] = script.parent
    cwd = inferencex if inferencex and runs.is_relative_to(inferencex) else runs.parent
    siblings.collect(runs, script, [runs.parent, *([inferencex, inferencex / "benchmarks"] if inferencex else [])])

    top = Path(os.path.commonpath([cwd, inferencex or cwd, *(p.parent for p in siblings.copies | siblings.links)]))
    interpreter = _interpreter(script, text)
    files = {
        str(path.relative_to(top)): _File(source, path == runs and interpreter[-1].endswith("sh"))
        for path, source in sorted(siblings.copies.items())
    }
    contract = _contract(script, text, files)
    unrecognised = [found for name, file in files.items() if agentic for found in file.patch(name, engine)]
    links = {str(path.relative_to(top)): source for path, source in sorted(siblings.links.items())}
    identity = digest({name: hashlib.sha256(file.data()).hexdigest() for name, file in files.items()}, list(links))
    prepared = PreparedScript(
        root=folder / identity,
        script=str(runs.relative_to(top)),
        cwd=str(cwd.relative_to(top)),
        inferencex=str(inferencex.relative_to(top)) if inferencex else None,
        interpreter=interpreter,
        contract=contract,
        agentic=agentic,
        extra_args_variable=EXTRA_ARGS[engine],
        reads_extra_args=any(EXTRA_ARGS[engine] in file.text for file in files.values()),
        digest=identity,
        diff=_shown("".join(file.diff(name) for name, file in files.items())),
        unrecognised=unrecognised,
        linked=list(links),
    )
    _write(prepared.root, files, links)
    return prepared


class _File:
    """One file of the copy. Shell and YAML are held as text, since bash runs neither a BOM nor CRLF."""

    def __init__(self, source: Path, runs_in_a_shell: bool) -> None:
        self.source = source
        self.shell = runs_in_a_shell or is_shell(source)
        self.is_text = self.shell or source.suffix.lower() in (*YAML, ".py", ".json")
        self.original = read_text(source, limit_mb=LIMIT_MB, errors="surrogateescape") if self.is_text else ""
        self.text = self.original

    def patch(self, name: str, engine: str) -> list[Unrecognised]:
        if self.shell:
            self.text, left = patch_shell(self.original, engine)
        elif self.source.suffix.lower() in YAML:
            self.text, left = patch_yaml(self.original)
        else:
            left = sorted({self.text.count("\n", 0, at) + 1 for at in mentions(self.text)})
        lines = self.original.split("\n")
        return [Unrecognised(file=name, line=line, text=_shown(lines[line - 1].strip()[:200])) for line in left]

    def data(self) -> bytes:
        return (
            self.text.encode(errors="surrogateescape") if self.is_text else read_bytes(self.source, limit_mb=LIMIT_MB)
        )

    def diff(self, name: str) -> str:
        before, after = (text.removesuffix("\n").split("\n") for text in (self.original, self.text))
        # No context: the lines around an edit may hold a token, and the diff is published.
        lines = difflib.unified_diff(before, after, f"a/{name}", f"b/{name}", n=0, lineterm="")
        return "".join(f"{line}\n" for line in lines)


def _shown(text: str) -> str:
    return printable(text.encode(errors="replace").decode())


def _interpreter(script: Path, text: str) -> list[str]:
    try:
        return (shlex.split(text.partition("\n")[0][2:]) if text.startswith("#!") else None) or ["bash"]
    except ValueError as error:
        raise BadInput(f"{script}: line 1 has an open quote; write it as #!/usr/bin/env bash") from error


def _inferencex(script: Path, text: str, env: Mapping[str, str]) -> Path | None:
    """The InferenceX checkout that the script runs in, or calls into."""
    for parent in script.parents:
        if parent.name == "benchmarks" and (parent / _LIBRARY).is_file():
            return parent.parent
    needs_library = re.search(rf"(?m)^\s*(source|\.) .*{_LIBRARY}", text) and not script.with_name(_LIBRARY).exists()
    if not needs_library and "INFERENCEX_PATH" not in text:
        return None
    if (named := env.get("INFERENCEX_PATH")) and (root := Path(named).expanduser().resolve()).joinpath(
        "benchmarks"
    ).is_dir():
        return root
    if needs_library and "MAGPIE_RUN_PHASE" in text:
        raise BadInput(
            f"{script}: it needs InferenceX's {_LIBRARY}; set INFERENCEX_PATH in [server.env] to a checkout on this machine"
        )
    return None


def _contract(script: Path, text: str, files: Mapping[str, _File]) -> Contract:
    if any(file.shell and "MAGPIE_SERVER_PID_FILE" in file.text for file in files.values()):
        return Contract.MAGPIE
    if re.search(r"(?m)^\s*(run_benchmark_serving|run_agentic_replay\w*)\b", text):
        raise BadInput(
            f"{script}: this recipe runs its own benchmark and has no server phase; "
            "use one of Magpie's generic scripts, or a copy that ends in `wait` once the server is started"
        )
    return Contract.FOREGROUND


def _write(root: Path, files: Mapping[str, _File], links: Mapping[str, Path]) -> None:
    """All or nothing, so a copy that exists is whole. A launch may be using it, so it stays as it is."""
    if root.exists():
        return
    root.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
        staged = Path(scratch, "copy")
        for name, file in files.items():
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).write_bytes(file.data())
            (staged / name).chmod(0o755 if file.shell else file.source.stat().st_mode & 0o777 | 0o200)
        for name, source in links.items():
            if not (staged / name).exists():
                (staged / name).parent.mkdir(parents=True, exist_ok=True)
                (staged / name).symlink_to(source)
        staged.rename(root)
