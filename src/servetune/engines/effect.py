"""Tells whether a variant's flags took effect. A no needs proof; what cannot be proved either way is unknown."""

import math
import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from servetune.common.flags import Dialect, Flag, canonical_value, parse_flags
from servetune.common.secrets import REDACTED_SETTING
from servetune.engines.base import Engine
from servetune.engines.readback import boolean, flatten, json_object
from servetune.hosts.base import Host
from servetune.ledger.records.launches import Answer, Effect
from servetune.ledger.records.readback import Settings

_LAUNCHERS = {"sh", "bash", "dash", "ash", "zsh", "ksh", "env", "timeout", "setsid", "sudo"}
_SYNONYMS = {"half": "float16", "float": "float32", "bf16": "bfloat16", "enabled": "on", "disabled": "off"}


def flag_changes(dialect: Dialect, before: Sequence[str], after: Sequence[str]) -> tuple[list[str], list[str]]:
    """The words that `after` adds or changes, and those that it removes."""
    old, new = dialect.canonical(before), dialect.canonical(after)
    kept = [setting for setting in new if new[setting] == old.get(setting)]
    return dialect.without(after, kept), dialect.without(before, new)


def flag_effects(
    engine: Engine,
    added: Sequence[str],
    removed: Sequence[str],
    settings: Settings,
    command_lines: Sequence[Sequence[str]],
    *,
    port: int,
    script_host: Host | None = None,
    script_cwd: str = ".",
) -> dict[str, Effect]:
    """Whether the flags took effect, by the setting that each controls.

    `command_lines` are the process tree's, parents first. `script_host` is given when the flags travelled in the
    engine's EXTRA_*_ARGS variable, which a server might read for itself. Relative paths start at `script_cwd`.
    """
    dialect = engine.dialect
    argv = _server_argv(engine, command_lines, port)
    if argv and script_host and not engine.program(argv):
        argv = None if script_host.call(_may_read, argv, engine.extra_args_variable, script_cwd) else argv
    adding = [flag for flag in parse_flags(added) if flag.name]
    removing = [flag for flag in parse_flags(dialect.without(removed, [flag.name for flag in adding])) if flag.name]
    # A later use of a setting overrides an earlier one, which is then not expected to show.
    adding = list({dialect.setting(flag.name): flag for flag in adding}.values())
    effects = {dialect.setting(flag.name): _added(engine, flag, settings, argv, command_lines) for flag in adding}
    return effects | {dialect.setting(flag.name): _removed(engine, flag, settings, argv) for flag in removing}


def combined(effects: Sequence[Effect]) -> Effect:
    """No if any is, else unknown if any is, else yes."""
    for answer in (Answer.NO, Answer.UNKNOWN, Answer.YES):
        if reasons := dict.fromkeys(effect.reason for effect in effects if effect.answer is answer):
            return Effect(answer=answer, reason="; ".join(reasons))
    return Effect(answer=Answer.UNKNOWN, reason="no flag changed, and only flags are read back")


def _server_argv(engine: Engine, command_lines: Sequence[Sequence[str]], port: int) -> list[str] | None:
    """The innermost process that was told the port. None if the server rewrote its title, or was told another way."""
    names_port = re.compile(rf"([\w.=-]+[=:])?{port}")
    lines = [
        list(line)
        for line in command_lines
        if line and PurePosixPath(line[0]).name not in _LAUNCHERS and any(map(names_port.fullmatch, line[1:]))
    ]
    lines = [line for line in lines if engine.program(line)] or lines
    return lines[-1] if lines else None


def _may_read(argv: list[str], variable: str, cwd: str) -> bool:
    """Whether the server may read the variable. False only if its command names source files, and none has it."""
    import pathlib

    try:
        sources = [pathlib.Path(cwd, word).read_bytes() for word in argv if word.endswith((".py", ".js", ".rb", ".pl"))]
    except OSError:
        return True
    return not sources or any(variable.encode() in source for source in sources)


def _added(
    engine: Engine, flag: Flag, settings: Settings, argv: list[str] | None, command_lines: Sequence[Sequence[str]]
) -> Effect:
    key = _key(engine.dialect, flag)
    shown = is_shown(engine, flag, settings.values)
    if shown is not Answer.UNKNOWN:
        said = f"resolved {key} to {settings.values[key]}" if key in settings.values else "shows it"
        return Effect(answer=shown, reason=f"{flag.name}: {engine.name} {said}")
    arrived = is_shown(engine, flag, settings.requested) is Answer.YES or engine.dialect.values(argv or (), "--config")
    if argv and not arrived and not _carries(engine.dialect, argv, flag):
        # A front end may hold the port and hand the flags to a server behind it.
        behind = command_lines[[list(line) for line in command_lines].index(argv) + 1 :]
        if not any(_carries(engine.dialect, line, flag) for line in behind):
            reason = f"{flag.name} is not on the server's command line as given: a wrapper dropped or overrode it"
            return Effect(answer=Answer.NO, reason=reason)
    said = f"resolved {key} to {settings.values[key]}" if key in settings.values else "does not report it"
    return Effect(answer=Answer.UNKNOWN, reason=f"{flag.name}: the server {said}")


def _removed(engine: Engine, flag: Flag, settings: Settings, argv: list[str] | None) -> Effect:
    shown = is_shown(engine, flag, settings.values)
    if shown is Answer.NO:
        return Effect(answer=Answer.YES, reason=f"{flag.name} no longer holds")
    # A value that is still the same may be the default, but a switch that is still on was not lifted.
    if shown is Answer.YES and not flag.values:
        return Effect(answer=Answer.NO, reason=f"{flag.name} was removed, and {engine.name} still runs that way")
    if argv and _carries(engine.dialect, argv, flag):
        return Effect(answer=Answer.NO, reason=f"{flag.name} was removed, and a wrapper put it back")
    if argv and engine.program(argv) and not engine.dialect.values(argv, "--config"):
        return Effect(answer=Answer.YES, reason=f"{flag.name} is gone from the server's command line")
    return Effect(answer=Answer.UNKNOWN, reason=f"{flag.name}: the server does not report it")


def _carries(dialect: Dialect, argv: Sequence[str], flag: Flag) -> bool:
    """Whether the flag is in force on a command line. A wrapper may put words of its own after it."""
    ((setting, (wanted,)),) = dialect.canonical(flag.words).items()
    return any(use[: len(wanted)] == wanted for use in dialect.canonical(argv).get(setting, []))


def _key(dialect: Dialect, flag: Flag) -> str:
    return dialect.setting(flag.name).lstrip("-").replace("-", "_")


def is_shown(engine: Engine, flag: Flag, values: dict[str, str]) -> Answer:
    """Whether the values are those that the flag asks for."""
    key = _key(engine.dialect, flag)
    if not flag.values:
        state = boolean(values.get(key))
        wanted = not engine.dialect.name(flag.name).startswith("--no-")
        return Answer.UNKNOWN if state is None else Answer.YES if state == wanted else Answer.NO
    asked = " ".join(flag.values)
    if fields := flatten(json_object(asked)):
        same = all(_compared(value, values.get(f"{key}.{name}")) is Answer.YES for name, value in fields.items())
        return Answer.YES if same else Answer.UNKNOWN
    answer = _compared(asked, values.get(key))
    # Nested values are enums as often as not, with a name on one side and a number on the other.
    return Answer.UNKNOWN if answer is Answer.NO and (key in engine.adjusted or "." in key) else answer


def _compared(asked: str, resolved: str | None) -> Answer:
    if resolved is None or REDACTED_SETTING in resolved:
        return Answer.UNKNOWN
    ours, theirs = _plain(asked), _plain(resolved)
    if ours == theirs:
        return Answer.YES
    if re.fullmatch(r"[1-9][\d.]*|0\.\d+", ours) and re.fullmatch(r"\d+(\.\d+)?", theirs) and ours.count(".") < 2:
        return Answer.YES if math.isclose(float(ours), float(theirs), rel_tol=1e-6) else Answer.NO
    # Only two unrelated plain words differ for sure: auto, 0, -1, 8k, paths, lists and families such as fp8 resolve.
    words = all(re.fullmatch(r"[a-z]\w*", word) for word in (ours, theirs))
    related = ours in theirs or theirs in ours or ours.partition("_")[0] == theirs.partition("_")[0]
    related |= ours == "auto" or theirs in ("null", "true", "false") or ours in ("true", "false")
    return Answer.NO if words and not related else Answer.UNKNOWN


def _plain(value: str) -> str:
    words = re.sub(r"""[\[\]"',]""", " ", value.lower().removeprefix("torch.")).split()
    plain = " ".join(map(canonical_value, words))
    return _SYNONYMS.get(plain, re.sub(r"(?<=\w)-", "_", plain))
