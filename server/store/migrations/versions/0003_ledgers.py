"""What each deployed site's own ledger says that it has sent in a run."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "ledgers",
        sa.Column("run_id", sa.Text, nullable=False),
        sa.Column("site", sa.Text, nullable=False),
        sa.Column("statement", sa.JSON(none_as_null=True), nullable=False),
        sa.PrimaryKeyConstraint("run_id", "site", name="pk_ledgers"),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], "fk_ledgers_run_id", ondelete="CASCADE"),
    )
