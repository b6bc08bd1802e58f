"""trace-evidence.md. Names and log lines go into code spans, where they stay text."""

import jinja2

from servetune.evidence.records import Evidence
from servetune.evidence.trace_gaps import how_to_fold
from servetune.text import printable


def one_line(value: object, width: int) -> str:
    line = " ".join(printable(str(value)).split())
    return line if len(line) <= width else line[: width - 3] + "..."


def _code(value: object, width: int = 600) -> str:
    return "" if value in (None, "") else "`" + one_line(value, width).replace("`", "'") + "`"


def _cell(value: object) -> str:
    return _code(value, 120).replace("|", "\\|")


def _percent(share: float | None) -> str:
    return "unknown" if share is None else f"{share:.1%}"


def render_markdown(evidence: Evidence) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("servetune.evidence"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"code": _code, "cell": _cell, "percent": _percent, "how_to_fold": how_to_fold}
    return templates.get_template("trace-evidence.md.j2").render(dict(evidence))
