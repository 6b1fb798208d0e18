"""The database's tables. A change here needs a migration in `migrations/versions`."""

from datetime import UTC, datetime
from typing import Any, ClassVar, Literal

from sqlalchemy import JSON, BigInteger, DateTime, Double, ForeignKey, MetaData, String, Text
from sqlalchemy.orm import DeclarativeBase, Mapped, MappedAsDataclass, mapped_column, relationship

Status = Literal["running", "finished", "failed", "interrupted"]


class Base(MappedAsDataclass, DeclarativeBase, kw_only=True):
    # Named constraints are the only ones that a SQLite migration can alter.
    metadata = MetaData(
        naming_convention={"pk": "pk_%(table_name)s", "fk": "fk_%(table_name)s_%(column_0_name)s"}
    )
    type_annotation_map: ClassVar[dict[Any, Any]] = {
        str: Text,
        float: Double,
        Status: String(16),
        datetime: DateTime(timezone=True),
        dict[str, Any]: JSON(none_as_null=True),
    }


class OfRun(Base):
    __abstract__ = True

    run_id: Mapped[str] = mapped_column(
        ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True, sort_order=-1
    )


class Site(OfRun):
    """A site's description of itself, and its place in the order in which sites joined."""

    __tablename__ = "sites"

    name: Mapped[str] = mapped_column(primary_key=True)
    position: Mapped[int]
    description: Mapped[dict[str, Any]]


class Turn(OfRun):
    """A site is to teach in a stage. It may have a turn in several.

    This is the list as it was planned. `Plan` takes out the turns that a site stayed away from.
    """

    __tablename__ = "turns"

    stage: Mapped[int] = mapped_column(primary_key=True)
    site: Mapped[str] = mapped_column(primary_key=True)
    joint: Mapped[bool] = mapped_column(default=False)
    """Whether it trains one model with all the others, even if there happens to be no other."""


class Batch(OfRun):
    """What a turn teaches: a `protocol.Batch`. A turn without one teaches all that its site has."""

    __tablename__ = "batches"

    stage: Mapped[int] = mapped_column(primary_key=True)
    site: Mapped[str] = mapped_column(primary_key=True)
    record: Mapped[dict[str, Any]]
    added_by: Mapped[str | None] = mapped_column(default=None)
    """The run whose update added the turn."""


class Round(OfRun):
    __tablename__ = "rounds"

    stage: Mapped[int] = mapped_column(primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    site: Mapped[str] = mapped_column(primary_key=True)
    figures: Mapped[dict[str, Any]]
    seconds: Mapped[float]
    reply_bytes: Mapped[int] = mapped_column(BigInteger)


class Stage(OfRun):
    """A stage that is trained and calibrated. It is evaluated once it has metrics."""

    __tablename__ = "stages"

    number: Mapped[int] = mapped_column(primary_key=True)
    training: Mapped[dict[str, Any]]
    calibration: Mapped[dict[str, Any]]


class Metric(OfRun):
    """One site's test counts after one stage."""

    __tablename__ = "metrics"

    stage: Mapped[int] = mapped_column(primary_key=True)
    site: Mapped[str] = mapped_column(primary_key=True)
    counts: Mapped[dict[str, Any]]
    reply_bytes: Mapped[int] = mapped_column(BigInteger)


class Gap(OfRun):
    """A site that stayed away from `stage` on. If it had `taught`, it is still in the model."""

    __tablename__ = "gaps"

    site: Mapped[str] = mapped_column(primary_key=True)
    stage: Mapped[int]
    taught: Mapped[bool]


class Ledger(OfRun):
    """A deployed site's latest `Statement`. It also counts replies that never arrived."""

    __tablename__ = "ledgers"

    site: Mapped[str] = mapped_column(primary_key=True)
    statement: Mapped[dict[str, Any]]


class Artefact(OfRun):
    """The latest safetensors file under a name, in the run's folder or in its vault."""

    __tablename__ = "artefacts"

    name: Mapped[str] = mapped_column(primary_key=True)
    file: Mapped[str]
    sha256: Mapped[str]


def _children(*order: Any) -> Any:
    return relationship(order_by=order, viewonly=True, init=False, repr=False, lazy="raise")


class Run(Base):
    __tablename__ = "runs"

    id: Mapped[str] = mapped_column(primary_key=True)
    created: Mapped[datetime]
    version: Mapped[str]
    status: Mapped[Status]
    error: Mapped[str | None] = mapped_column(init=False)
    options: Mapped[dict[str, Any]]
    """What was asked for. The next two are empty until they have been worked out from it."""
    settings: Mapped[dict[str, Any]]
    federation: Mapped[dict[str, Any]]
    parent: Mapped[str | None] = mapped_column(default=None)
    """The run that this one was made of. It may have been deleted."""
    change: Mapped[dict[str, Any] | None] = mapped_column(default=None)
    """With a parent: a `server.planning.lineage.Change`."""

    sites: Mapped[list[Site]] = _children(Site.position)
    turns: Mapped[list[Turn]] = _children(Turn.stage, Turn.site)
    batches: Mapped[list[Batch]] = _children(Batch.stage, Batch.site)
    rounds: Mapped[list[Round]] = _children(Round.stage, Round.number, Round.site)
    stages: Mapped[list[Stage]] = _children(Stage.number)
    metrics: Mapped[list[Metric]] = _children(Metric.stage, Metric.site)
    gaps: Mapped[list[Gap]] = _children(Gap.stage, Gap.site)
    ledgers: Mapped[list[Ledger]] = _children(Ledger.site)

    @property
    def steps(self) -> int:
        """It grows with every step that is committed."""
        return len(self.sites) + len(self.rounds) + len(self.stages) + len(self.metrics)

    @property
    def origin(self) -> str:
        """The first of the runs that this one comes from."""
        return str(self.federation.get("origin", self.id))

    @property
    def is_worse(self) -> bool:
        """Whether an update that led to it cost some site more than its margin."""
        return bool(((self.change or {}).get("review") or {}).get("worse"))

    @property
    def began(self) -> datetime:
        """`created` in UTC, as SQLite keeps no zone."""
        return self.created.replace(tzinfo=self.created.tzinfo or UTC).astimezone(UTC)
