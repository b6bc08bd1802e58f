"""Format 1: sessions, and their append-only entries."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "servetune_sessions",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("started_at", sa.Float, nullable=False),
    )
    op.create_table(
        "servetune_entries",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("session", sa.String, sa.ForeignKey("servetune_sessions.id"), nullable=False),
        sa.Column("topic", sa.String, nullable=False),
        sa.Column("key", sa.String, nullable=False),
        sa.Column("at", sa.Float, nullable=False),
        sa.Column("body", sa.Text, nullable=False),
    )
    op.create_index("servetune_entries_by_key", "servetune_entries", ["topic", "session", "key"])
