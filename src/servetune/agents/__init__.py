"""Agents propose, and servetune measures.

Only a diff or a vetted change is taken from an agent. Its faults come back as data, no secret is in what comes back,
and no process of its own outlives its call.
"""

from servetune.agents.base import Agent, Reply
from servetune.agents.checking import Check, CheckState, Harness
from servetune.agents.choosing import adviser, kernel_agent, preflight
from servetune.agents.handoff import Brief, write_handoff
from servetune.agents.kernel import Attempt, Ending, attempt
from servetune.agents.prompts import Tried
from servetune.agents.roles import Advice, Context, Proposal, Review, critic, repair, specialist
from servetune.agents.vetting import vet

__all__ = [
    "Advice",
    "Agent",
    "Attempt",
    "Brief",
    "Check",
    "CheckState",
    "Context",
    "Ending",
    "Harness",
    "Proposal",
    "Reply",
    "Review",
    "Tried",
    "adviser",
    "attempt",
    "critic",
    "kernel_agent",
    "preflight",
    "repair",
    "specialist",
    "vet",
    "write_handoff",
]
