"""Why a server is slow, from the files that its run wrote.

Every figure is measured or None, and an unreadable file costs only its own reader.
"""

from servetune.evidence.records import Domain, Evidence, Finding, Gap, Lane, State, Target

__all__ = ["Domain", "Evidence", "Finding", "Gap", "Lane", "State", "Target"]
