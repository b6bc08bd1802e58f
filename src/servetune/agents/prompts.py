"""Prompts and the hand-off, from their templates. Text from logs, patches and agents is fenced, so it stays text."""

import functools
import re
import shlex

import jinja2

from servetune.records import Record
from servetune.text import printable


class Tried(Record):
    """A candidate or an attempt, as an agent is told of it."""

    name: str
    verdict: str
    reason: str
    change: str = ""
    """Its flags and variables, or its diff."""


def fenced(text: str, limit: int = 20_000) -> str:
    if len(text) > limit:
        text = f"{text[:limit]}\n[cut off: {len(text) - limit} more characters]"
    text = printable(text).rstrip("\n")
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def inline(text: object) -> str:
    line = " ".join(printable(str(text)).replace("`", "'").split())
    return f"`{line[:600]}`"


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("servetune.agents"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"fenced": fenced, "inline": inline, "command": shlex.join}
    return templates


def render(template: str, **values: object) -> str:
    return _templates().get_template(f"{template}.md.j2").render(values)
