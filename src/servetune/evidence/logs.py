"""Reads a server log: which engine wrote it, the known faults and warnings in it, and how to read them together."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

from servetune.common.records import Record
from servetune.common.secrets import redact
from servetune.common.text import packaged_table
from servetune.engines import ENGINES, engine_of_log
from servetune.evidence.log_lines import LogLines
from servetune.ledger.records.evidence import GAPS_PER_READER, ActingPhase, Domain, Finding, FindingState, Gap, Reader
from servetune.ledger.records.readback import Settings

LINES_SHOWN = 8
LINE_WIDTH = 300
_TRACEBACK = "server.traceback"


class LogRule(Record):
    """A fault or warning to look for in a log: one table of log_rules.toml."""

    name: str
    role: Literal["cause", "consequence", "start"] | None = None
    """A cause of a crash, what follows from one, or a warning that only a log of an engine's start would show."""
    wording: tuple[str, ...] = ()
    """Patterns for what any server may log."""
    reading: str
    needs: str = r"\S"
    """What a log must hold for its silence to mean "not detected"."""
    remedy: tuple[str, ActingPhase, Domain] | None = None
    """For a finding that is a gap."""

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        own = (engine.log_patterns.get(self.name) for engine in ENGINES.values())
        return re.compile("|".join(filter(None, [*self.wording, *own])))


RULES = [LogRule(name=name, **table) for name, table in packaged_table("servetune.evidence", "log_rules.toml").items()]

# Lines that quote settings or source code, which may hold any word, and keys too.
QUOTING = re.compile(r"server_args=|non-default args:|with config: |^\s+raise |^\s+except ")
PREFIX = re.compile(r"^(?:\(\S+ pid=\d+\) ?|\[rank\d+\]: ?|[A-Z]+ [\d-]+ [\d:]+ \[\S+\] ?|\[\d{4}-[^]]{1,60}\] ?)+")
_LOGGED = re.compile(r"\d\d:\d\d:\d\d|\b(?:INFO|WARN(?:ING)?|ERROR|DEBUG)\b|[Ee]rror:|[Ll]istening on")
EXCEPTION = re.compile(r"^[\w.]*(?:Error|Exception|Interrupt|Exit)(?::|$)")
_PROGRESS_BAR = re.compile(r"^.*\| \d+/\d+ \[[^]]*\] ?")


class LogReport(Record):
    """What `inspect` says of a server log."""

    kind: Literal["log"] = "log"
    engine: str | None
    version: str | None
    prefix_cache: bool | None
    findings: tuple[Finding, ...]
    gaps: tuple[Gap, ...]


@dataclass
class _Hits:
    """What a log holds for one rule."""

    count: int = 0
    first_row: int = 0
    shown: dict[str, str] = field(default_factory=dict)
    """The first line of each kind."""

    def show(self, line: str, rule: LogRule | None = None) -> None:
        if len(self.shown) < LINES_SHOWN:
            line = (_excerpt(line, rule) if rule else redact(line))[:LINE_WIDTH]
            self.shown.setdefault(re.sub(r"\b(?:0x\w+|\d+)\b", "", line), line.strip())


def read_log(path: Path, size: int | None = None) -> LogReport:
    log = LogLines(path, size)
    hits = _search(log.distinct())
    engine = engine_of_log(text := log.ends())
    settings = engine.settings(None, text) if engine else Settings()
    findings = tuple(_finding(rule, hits, text, has_start=engine is not None) for rule in RULES)
    return LogReport(
        engine=engine.name if engine else None,
        version=settings.version,
        prefix_cache=settings.prefix_cache,
        findings=findings,
        gaps=_gaps(findings),
    )


def _search(lines: Iterable[tuple[str, int]]) -> dict[str, _Hits]:
    """Each rule's hits. For tracebacks, the lines shown are the exceptions."""
    hits = {rule.name: _Hits() for rule in RULES}
    for row, (written, count) in enumerate(lines):
        if QUOTING.search(line := PREFIX.sub("", written)):
            continue
        if EXCEPTION.match(line):
            hits[_TRACEBACK].show(line)
        for rule in RULES:
            if rule.pattern.search(line):
                found = hits[rule.name]
                found.first_row = found.first_row if found.count else row
                found.count += count
                if rule.name != _TRACEBACK:
                    found.show(line, rule)
    return hits


def _finding(rule: LogRule, hits: Mapping[str, _Hits], text: str, *, has_start: bool) -> Finding:
    """`has_start`: the log holds an engine's start, where it warns."""
    if (found := hits[rule.name]).count:
        lines, reading = tuple(found.shown.values()) or ("Traceback, cut off",), _reading(rule, hits)
        return Finding(rule=rule.name, state=FindingState.DETECTED, count=found.count, lines=lines, reading=reading)
    if re.search(rule.needs, text) and (has_start or rule.role != "start"):
        return Finding(rule=rule.name, state=FindingState.NOT_DETECTED, count=0)
    return Finding(rule=rule.name, state=FindingState.UNKNOWN)


def _excerpt(line: str, rule: LogRule) -> str:
    """The message, without a progress bar or a long preamble on its line. Secrets go first, while they are whole."""
    line = redact(_PROGRESS_BAR.sub("", line))
    match = rule.pattern.search(line)
    return line[max(0, match.end() - LINE_WIDTH + 100) if match else 0 :]


def _reading(rule: LogRule, hits: Mapping[str, _Hits]) -> str:
    if rule.name == "device.queue_exception" and hits["device.memory_fault"].count:
        return "With the memory fault, this is a bad address in a kernel."
    for cause in RULES[: RULES.index(rule)] if rule.role == "consequence" else ():
        # An engine announces its death before it prints the traceback that holds the cause.
        earlier = hits[cause.name].first_row < hits[rule.name].first_row
        if hits[cause.name].count and (earlier or rule.name == "engine.dead"):
            return f"This is a consequence of {cause.name}, and not the cause."
    return rule.reading


def _gaps(findings: Sequence[Finding]) -> tuple[Gap, ...]:
    detected = {finding.rule: finding for finding in findings if finding.state is FindingState.DETECTED}
    gaps = [
        Gap(
            reader=Reader.LOG,
            subject=rule.name,
            measured=f"{finding.count} in the log, the first: {finding.lines[0]}",
            cost=f"{rule.reading} The log does not say how much time that takes.",
            remedy=rule.remedy[0],
            lane=rule.remedy[1],
            domain=rule.remedy[2],
        )
        for rule in RULES
        if rule.remedy and (finding := detected.get(rule.name))
    ]
    return tuple(gaps[:GAPS_PER_READER])


def is_log(text: str, findings: Sequence[Finding]) -> bool:
    """Whether text that no known engine wrote looks like a log."""
    return any(finding.state is FindingState.DETECTED for finding in findings) or bool(_LOGGED.search(text))
