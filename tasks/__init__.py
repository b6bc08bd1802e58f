"""Thin Prefect tasks over the core, with their cache keys and retries."""
