"""Variants: changes to flags and environment, whose identity is what they would run."""

from servetune.variants.candidates import Candidate, Change, Config, Kind, Stack
from servetune.variants.flags import Dialect, Flag, canonical_value, parse_flags

__all__ = ["Candidate", "Change", "Config", "Dialect", "Flag", "Kind", "Stack", "canonical_value", "parse_flags"]
