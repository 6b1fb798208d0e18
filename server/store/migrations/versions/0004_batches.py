"""What each turn teaches, now that a site may come back with more."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "batches",
        sa.Column("run_id", sa.Text, nullable=False),
        sa.Column("stage", sa.Integer, nullable=False),
        sa.Column("site", sa.Text, nullable=False),
        sa.Column("record", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("added_by", sa.Text, nullable=True),
        sa.PrimaryKeyConstraint("run_id", "stage", "site", name="pk_batches"),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], "fk_batches_run_id", ondelete="CASCADE"),
    )
