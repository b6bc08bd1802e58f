"""Why a server is slow, from the files that its run wrote.

Every figure is measured or None, and an unreadable file costs only its own reader.
"""

from servetune.evidence.gathering import gather
from servetune.evidence.inspection import Report, inspect_path
from servetune.evidence.markdown import render_markdown
from servetune.evidence.records import Domain, Evidence, Finding, Gap, Lane, State, Target
from servetune.evidence.requests import compare_requests, stall_inflation
from servetune.evidence.terminal import render_text

__all__ = [
    "Domain",
    "Evidence",
    "Finding",
    "Gap",
    "Lane",
    "Report",
    "State",
    "Target",
    "compare_requests",
    "gather",
    "inspect_path",
    "render_markdown",
    "render_text",
    "stall_inflation",
]
