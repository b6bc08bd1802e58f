"""Reports. Each is derived from the ledger alone, so it can be rendered again at any time."""

from servetune.report.files import pages, write_report
from servetune.report.summary import Report, Story, status_from, status_of, story_of

__all__ = ["Report", "Story", "pages", "status_from", "status_of", "story_of", "write_report"]
