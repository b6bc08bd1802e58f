"""The session and its phases, as Prefect flows. Start reading at `session.py`."""

from servetune.privacy import turn_telemetry_off

turn_telemetry_off()
