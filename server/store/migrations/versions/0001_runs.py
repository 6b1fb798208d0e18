"""Runs with their sites, rounds, stages, metrics, gaps and artefacts."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "runs",
        *_required(id=sa.Text, created=sa.DateTime(timezone=True), version=sa.Text),
        *_required(status=sa.String(16), options=sa.JSON, settings=sa.JSON, federation=sa.JSON),
        sa.Column("error", sa.Text),
        sa.Column("parent", sa.Text),
        sa.Column("change", sa.JSON),
        sa.PrimaryKeyConstraint("id", name="pk_runs"),
    )
    _create_child("sites", {"name": sa.Text}, position=sa.Integer, description=sa.JSON)
    _create_child(
        "rounds",
        {"stage": sa.Integer, "number": sa.Integer, "site": sa.Text},
        figures=sa.JSON,
        seconds=sa.Double,
        reply_bytes=sa.BigInteger,
    )
    _create_child("stages", {"number": sa.Integer}, training=sa.JSON, calibration=sa.JSON)
    _create_child(
        "metrics", {"stage": sa.Integer, "site": sa.Text}, counts=sa.JSON, reply_bytes=sa.BigInteger
    )
    _create_child("gaps", {"site": sa.Text}, stage=sa.Integer, taught=sa.Boolean)
    _create_child("artefacts", {"name": sa.Text}, file=sa.Text, sha256=sa.Text)


def _required(**types: Any) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name, kind in types.items()]


def _create_child(table: str, key: dict[str, Any], /, **columns: Any) -> None:
    op.create_table(
        table,
        *_required(run_id=sa.Text, **key, **columns),
        sa.PrimaryKeyConstraint("run_id", *key, name=f"pk_{table}"),
        sa.ForeignKeyConstraint(
            ["run_id"], ["runs.id"], name=f"fk_{table}_run_id", ondelete="CASCADE"
        ),
    )
