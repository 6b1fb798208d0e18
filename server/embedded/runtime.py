"""A federation whose sites all live in this process."""

import threading
import traceback
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from fedsim.admission import check_federation
from fedsim.errors import FedsimError, InputError, RunError, first_few
from fedsim.methods.registry import build_method, method_type
from fedsim.metrics.subgroups import FEWEST_IN_GROUP
from fedsim.protocol import Describe, Description, Failure, Holdings
from fedsim.settings.sections import Settings
from server.embedded.keeping import training_again, vault
from server.errors import OLDER_READING, failure_error
from server.planning.options import Options
from server.planning.plan import Plan
from server.planning.schedules import Roster, order_sites
from server.progress import Listener
from server.store import Journal, Workspace
from server.store.tables import Run
from sites.cache.folder import cache_folder, in_use
from sites.catalogue.federation import read_federation
from sites.catalogue.spec import SiteSpec
from sites.demos.catalogue import demo_folder

if TYPE_CHECKING:
    from fedsim.backbone import Backbone
    from sites.gate import Admission, Examination, Kept

_AFTER_READING = {"method", "seed", "schedule", "rotation", "backbone", "train"}
_READING = {*Settings.model_fields} - _AFTER_READING
"""The settings that may bear on what examining a site finds, apart from those of `_DEALING`."""
_DEALING = {"split": {"seed", "fold"}}
_ONE_AT_A_TIME = threading.Lock()
"""A process keeps one backbone on a device, which runs side by side would take from each other."""


@dataclass(frozen=True)
class Embedded:
    sites: list[SiteSpec]
    settings: dict[str, Any]
    """Those of federation.toml."""
    roster: Roster
    cache: Path

    @classmethod
    def open(cls, options: Options) -> Self:
        """The federation in the data folder, or else a demo, which is generated if need be."""
        cache = cache_folder(options.cache)
        folder = options.data or demo_folder(str(options.demo), cache)
        federation = read_federation(folder, options.guests)
        roster = Roster(
            name=federation.name,
            sites=[site.name for site in federation.sites],
            ordered=federation.ordered,
            synthetic=federation.synthetic,
        )
        return cls(federation.sites, federation.settings, roster, cache)

    def only(self, names: list[str]) -> Self:
        """Without the sites that were added to the folder after a run began."""
        if missing := [name for name in names if name not in self.roster.sites]:
            raise InputError(
                f"The federation '{self.roster.name}' lacks {first_few(missing)} of this run's "
                "sites. Put them back, or give the run's own folder with --data."
            )
        return replace(self, sites=[site for site in self.sites if site.name in names])

    def describe(
        self, runs: Iterable[tuple[Settings, Collection[str]]], device: str
    ) -> list[dict[str, Description]]:
        """What each site would say at the start of each run. Raises what any of them would raise.

        With its settings come the names of those that must act. Runs that read the files alike
        share one reading, and those that follow on with one backbone share its loading.
        """
        from sites.client.site import described, release_backbone

        readings: dict[str, list[Examination]] = {}
        said = []
        try:
            for settings, given in runs:
                way = settings.model_dump_json(include=_READING, exclude=_DEALING)
                if way not in readings:
                    readings[way] = self._examine(self.sites, settings, Listener())
                admission = self._admit(readings[way], settings)
                self._check(admission.exactly_dated(), settings, given)
                holdings = admission.holdings
                said.append({n: described(own, settings, device) for n, own in holdings.items()})
        finally:
            release_backbone()
        return said

    def public_lists(self, settings: Settings) -> dict[str, list[str]]:
        """Those that a guarded run needs, as settings: the run's own, or else from the data."""
        privacy, lists = settings.privacy, dict[str, list[str]]()
        needs_values = settings.subgroups and not (privacy.exact_counts or privacy.subgroup_values)
        if not privacy.guarded or (privacy.classes and not needs_values):
            return lists
        examined = self._examine(self.sites, settings, Listener())
        manifests = self._admit(examined, settings, whole=False).manifests.values()
        if not privacy.classes:
            names = {name for own in manifests for c in own.cases for name in own.classes_of(c)}
            lists["privacy.classes"] = sorted(names)
        if needs_values:
            cells = {(v, c.patient) for own in manifests for c in own.cases for _, v in c.subgroups}
            common = Counter(value for value, _ in cells).items()
            values = {v.casefold(): v for v, n in sorted(common) if n >= FEWEST_IN_GROUP}
            lists["privacy.subgroup_values"] = [*values.values()]
        return lists

    def holdings_in(self, run_id: str, settings: Settings) -> dict[str, Holdings]:
        """Exactly, as a run found them. Without the sites whose record the cache has lost."""
        from sites.gate import kept_by

        kept = filter(None, (kept_by(run_id, site, self.cache) for site in self.sites))
        return {own.spec.name: own.manifest.holdings(own.spec, settings) for own in kept}

    def check_apart(self, settings: Settings, given: Collection[str]) -> Roster:
        """Raise what a deployed run would, and for the copies that its sites could not find.

        Each of them splits alone, and has a cache of its own. Returns the roster to deploy: in the
        order of the real dates, if sites would tell only a rough year.
        """
        from sites.gate import admit

        for spec in self.sites:
            spec.check_own_folder()
        together = self._admit(self._examine(self.sites, settings, Listener()), settings)
        together.log_warnings()
        holdings: dict[str, Holdings] = {}
        sides: dict[tuple[str, str], str | None] = {}
        for name, site in together.sites.items():
            alone = admit([site], settings, None, whole=False)
            holdings |= alone.holdings
            sides |= {(name, case.file): case.split for case in alone.manifests[name].cases}
        self._check(holdings, settings, given)
        groups = ([place for place in group if place in sides] for group in together.copies)
        if torn := [group for group in groups if len({sides[place] for place in group}) > 1]:
            named = [" = ".join(f"{p.site}/{p.file} ({sides[p]})" for p in g[:3]) for g in torn]
            raise InputError(
                "Deployed sites split alone, so copies of one picture would lie on different "
                f"sides and inflate the scores: {first_few(named)}. Keep each picture at one "
                "site. 'fedsim check' finds the copies."
            )
        rough = settings.privacy.guarded and not all(site.joined for site in self.sites)
        if rough and (order := _chronology(self.roster, together.exactly_dated(), settings)):
            return self.roster.model_copy(update={"sites": order, "ordered": True})
        return self.roster

    def run(
        self, workspace: Workspace, run_id: str, settings: Settings, device: str, listener: Listener
    ) -> None:
        """The sites' own messages come as notes on the server's error: shown, but never stored."""
        listener.working("Loading the backbone")
        from fedsim.backbone import UnfitError, choose_devices
        from server.coordination.coordinator import opening, server_app
        from server.coordination.stages import lost_stages
        from server.transport.local_grid import run_locally
        from sites.client.app import create_app
        from sites.client.site import release_backbone, shared_backbone, shared_clip
        from sites.imaging.limits import OutOfMemoryError

        errors: dict[str, Exception] = {}
        sites = self.sites
        if method_type(settings.method, settings.task).pools:
            sites = [
                site.model_copy(update={"peers": [peer for peer in sites if peer is not site]})
                for site in sites
            ]
        devices = choose_devices(device)
        nodes: dict[str, Any] = {
            site.name: {"site": site.model_dump_json(), "cache": str(self.cache), "device": own}
            for site, own in zip(sites, cycle(devices))
        }
        run, own = workspace.load(run_id), vault(run_id, settings, self.cache)
        plan = Plan.of(run)
        lost = lost_stages(Journal(workspace, run_id, own), plan)
        again = [site for stage in lost for site in plan.turns[stage]]
        _ONE_AT_A_TIME.acquire()
        try:
            # Every site would refuse a bad backbone or setting alike. Say it once, and first.
            for name in devices[: len(sites)]:
                build_method(settings, shared_backbone(settings, name).shape)
                shared_clip(settings, name)
            with in_use(self.cache), training_again(run_id, again, listener):
                order = self._settle(run, settings, listener, shared_backbone(settings, devices[0]))
                self._renew(
                    opening(Journal(workspace, run_id, own), settings),
                    settings,
                    devices[0],
                    listener,
                )
                server = server_app(
                    workspace, run_id, settings, listener, vault=own, chronology=order
                )
                run_locally(server, create_app(errors.__setitem__), nodes)
        except FedsimError as error:
            for _, cause in sorted(errors.items()):
                if isinstance(cause, UnfitError):  # At the first pass, and at every site alike.
                    raise cause from None
                if isinstance(cause, InputError | OutOfMemoryError):
                    error.add_note(str(cause))
                elif not isinstance(cause, RunError | FloatingPointError | MemoryError):
                    error.add_note("".join(traceback.format_exception(cause)))
            raise
        finally:
            release_backbone()
            _ONE_AT_A_TIME.release()

    def _settle(
        self, run: Run, settings: Settings, listener: Listener, backbone: "Backbone"
    ) -> list[str]:
        """Split the sites that have no list of cases yet: together, so that copies meet.

        Returns the sites by their real dates, if the run's order is still to be made from those.
        """
        from sites.gate import kept_by, with_classes, with_pictures

        known, kept, lost, new = Plan.of(run).sites, [], [], []
        for site in self.sites:
            if site.name not in known:
                new.append(site)
            elif own := kept_by(run.id, site, self.cache) or kept_by(run.parent, site, self.cache):
                kept.append(own)
            else:
                lost.append(with_classes(site, known[site.name].classes))
        changed_since = (run.change or {}).get("action") in ("update", "erase") or Plan.of(
            run
        ).updates
        if (several := [site.name for site in lost]) and changed_since:
            raise InputError(
                f"{self.cache} has no record of when the cases of {first_few(several)} came and "
                "went. Give --cache the folder that the run used, or start a new run."
            )
        if lost and settings.privacy.epsilon is not None:
            raise InputError(
                f"{self.cache} has no record of what {first_few([s.name for s in lost])} spent on "
                "this run, so its guarantee could not be kept. Give --cache the folder that the "
                "run used, or start a new run."
            )
        if lost:  # They must come out as they were, before any newcomer was there.
            admission = self._admit(
                self._examine(lost, settings, listener), settings, kept, whole=False
            )
            now = admission.manifests
            if changed := [name for name in now if now[name].fingerprint() != known[name].data]:
                error = failure_error([Failure(site=name, code="data_changed") for name in changed])
                if settings.split.version == 1:
                    error.add_note(OLDER_READING)
                raise error
            for name in (name for name in now if known[name].teaches is None):
                now[name] = now[name].model_copy(update={"floor_counts": "cases"})
            kept += admission.keep(self.cache, run.id)
        order: list[str] = []
        if new:
            kept = [with_pictures(site, settings, self.cache) for site in kept]
            examined = self._examine(new, settings, listener, backbone)
            admission = self._admit(examined, settings, kept, whole=not known)
            admission.log_warnings()
            if not known:
                dated = admission.exactly_dated()
                self._check(dated, settings, Options.model_validate(run.options).given)
                order = _chronology(Roster(**run.federation), dated, settings)
            admission.keep(self.cache, run.id)
        return order

    def _renew(
        self, request: Describe, settings: Settings, device: str, listener: Listener
    ) -> None:
        """Let the sites of an update find what is new: one by one, so that copies meet."""
        from sites.client.guarded import site_of
        from sites.client.kit import Host
        from sites.gate import kept_by

        for spec in (site for site in self.sites if site.name in request.renew):
            if kept_by(request.run, spec, self.cache):
                continue
            listener.working(f"Looking for what is new at {spec.name}")
            lists = (
                kept_by(request.run, other, self.cache)
                or kept_by(request.parent, other, self.cache)
                for other in self.sites
                if other is not spec
            )
            host = Host(site=spec, device=device, cache=self.cache)
            site_of(host, request, settings).take_up(request, [*filter(None, lists)])

    def _check(
        self, holdings: Mapping[str, Holdings], settings: Settings, given: Collection[str]
    ) -> None:
        check_federation(holdings, settings, ordered=self.roster.ordered, given=given)
        joined = {name: site.joined for name, site in holdings.items()}
        order_sites(settings.schedule, self.roster, joined, settings.seed)

    def _examine(
        self,
        sites: list[SiteSpec],
        settings: Settings,
        listener: Listener,
        backbone: "Backbone | None" = None,
    ) -> "list[Examination]":
        """Given the `backbone`, their features are made as well, as far as that is quick."""
        from sites.gate import LookCache, examine

        examined, known, onlooker = [], LookCache(self.cache, settings.image), None
        for site in sites:
            listener.working(f"Checking the images of {site.name}")
            if backbone:
                from sites.features.frozen import FeatureCache
                from sites.features.head_start import HeadStart

                onlooker = HeadStart(
                    FeatureCache(self.cache / "features", site.path, backbone, settings)
                )
            try:
                examined.append(examine(site, settings, known, onlooker))
            except MemoryError as lack:
                failure = failure_error([Failure(site=site.name, code="out_of_memory")])
                failure.add_note(str(lack))
                raise failure from lack
        return examined

    def _admit(
        self,
        examined: "list[Examination]",
        settings: Settings,
        kept: "Sequence[Kept]" = (),
        *,
        whole: bool = True,
    ) -> "Admission":
        from sites.gate import admit

        admission = admit(examined, settings, self.cache, kept, whole=whole)
        if errors := sorted(admission.errors().items()):
            error = failure_error(
                [Failure(site=name, code="bad_input", count=len(e.problems)) for name, e in errors]
            )
            for _, cause in errors:
                error.add_note(str(cause))
            raise error
        return admission


def _chronology(roster: Roster, sites: Mapping[str, Holdings], settings: Settings) -> list[str]:
    joined = {name: site.joined for name, site in sites.items()}
    by_date = settings.schedule in ("chronological", "reverse") and all(joined.values())
    return order_sites("chronological", roster, joined, settings.seed) if by_date else []
