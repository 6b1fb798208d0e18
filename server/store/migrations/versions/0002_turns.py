"""A run's turns. Until now each site had one: at its position, or all in one stage if joint."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    turns = op.create_table(
        "turns",
        sa.Column("run_id", sa.Text, nullable=False),
        sa.Column("stage", sa.Integer, nullable=False),
        sa.Column("site", sa.Text, nullable=False),
        sa.Column("joint", sa.Boolean, nullable=False),
        sa.PrimaryKeyConstraint("run_id", "stage", "site", name="pk_turns"),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], "fk_turns_run_id", ondelete="CASCADE"),
    )
    runs = sa.table("runs", sa.column("id"), sa.column("settings", sa.JSON))
    sites = sa.table("sites", sa.column("run_id"), sa.column("name"), sa.column("position"))
    joint = sa.func.coalesce(runs.c.settings["schedule"].as_string(), "") == "joint"
    stage = sa.case((joint, 1), else_=sites.c.position)
    had = sa.select(runs.c.id, stage, sites.c.name, joint).where(runs.c.id == sites.c.run_id)
    op.execute(turns.insert().from_select(["run_id", "stage", "site", "joint"], had))
