"""Prefect blocks: hosts and credentials that are saved once and named in a spec."""
