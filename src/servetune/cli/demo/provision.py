"""Fetches and caches what the demo runs on: a llama.cpp server and SmolLM2."""

import asyncio
import os
import shutil
from pathlib import Path

from filelock import FileLock

from servetune.common.errors import ServetuneError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FILES = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
_LLAMA_CPP = "llama.cpp ==9222 cpu*"  # pinned, since flags get renamed


def _cache() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "servetune"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def llama_programs() -> Path:
    """The folder of `llama-server` and `llama-quantize`: the one on PATH, else conda-forge's build."""
    if (server := shutil.which("llama-server")) and Path(server).with_name("llama-quantize").exists():
        return Path(server).parent
    prefix = _cache() / "llama.cpp-9222"
    with FileLock(f"{prefix}.lock"):
        if not (prefix / ".complete").exists():
            asyncio.run(_install(prefix))
            (prefix / ".complete").touch()
    return prefix / "bin"


async def _install(prefix: Path) -> None:
    import rattler
    from rattler import exceptions

    try:
        packages = await rattler.solve(["conda-forge"], [_LLAMA_CPP], virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(packages, prefix, show_progress=True)
    except (exceptions.GatewayError, exceptions.SolverError, exceptions.InstallerError) as error:
        raise ServetuneError(
            f"could not install llama.cpp from conda-forge: {error}\nOr put its programs on PATH."
        ) from error


def weights() -> Path:
    """SmolLM2 as an F16 GGUF file."""
    target = _cache() / "smollm2-135m-instruct-f16.gguf"
    with FileLock(f"{target}.lock"):
        if not target.exists():
            from servetune.cli.demo.convert import convert

            partial = target.with_suffix(".partial")
            convert(checkpoint(), partial)
            partial.rename(target)
    return target


def checkpoint() -> Path:
    """A folder with SmolLM2 as it was published. Its files are fetched by name, since a mirror may not list them."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import hf_hub_download

    folder = _cache() / "smollm2-135m-instruct"
    try:
        for name in _FILES:
            hf_hub_download(MODEL, name, local_dir=folder)
    except OSError as error:
        raise ServetuneError(f"could not download {MODEL}: {error}") from error
    return folder
