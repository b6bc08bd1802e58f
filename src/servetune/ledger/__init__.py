"""The ledger: a workspace's append-only record. Every state, skip and report is derived from it."""

from servetune.ledger.gateway import Book, Ledger, Topic

__all__ = ["Book", "Ledger", "Topic"]
