"""Verdicts: only fresh pairs keep a candidate, only a finished measurement retires one, and every gate applies."""

from servetune.verdicts.rulings import Headline, Ruling, Verdict

__all__ = ["Headline", "Ruling", "Verdict"]
