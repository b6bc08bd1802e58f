"""Hosts: where commands run. Whatever we start ends when we do, however we end, and nothing else is signalled."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from servetune.hosts.base import Command, Finished, Host, Process
from servetune.hosts.hardware import Accelerator, Hardware, hardware
from servetune.hosts.local import LocalHost
from servetune.spec.hosts import HostSpec

__all__ = ["Accelerator", "Command", "Finished", "Hardware", "Host", "LocalHost", "Process", "hardware", "open_host"]


def open_host(spec: HostSpec, *, workspace: Path, env: Mapping[str, str], shared: Sequence[Path] = ()) -> Host:
    """A host that sees the workspace and the `shared` paths once they are pushed. Every command inherits `env`."""
    return LocalHost(env, spec.devices)
