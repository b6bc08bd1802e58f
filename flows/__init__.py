"""The session and its phases, as Prefect flows. Start reading at `session.py`."""
