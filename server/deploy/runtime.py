"""The deployment runtime: submit a run to a SuperLink, and follow it to its end."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from fedsim.errors import InputError, RunError, first_few
from fedsim.hosting.sources import deployed, planned
from fedsim.methods.resolving import acting, resolve_settings
from fedsim.settings.files import flatten
from fedsim.settings.sections import Settings
from server.deploy.attempt import Attempt
from server.deploy.link.control import Control, ControlError
from server.deploy.setup.deployment import Deployment
from server.embedded import Embedded
from server.errors import SiteInputError
from server.planning.options import Options
from server.planning.schedules import Roster
from server.progress import Listener
from server.store import Workspace

Drive = Callable[[Workspace, str, Settings, Listener], None]

_POLL_SECONDS = 0.2
_ASK_SECONDS = 2
_START_SECONDS = 300
_RETURN_SECONDS = 120
_STOP_SECONDS = 10
_FRUITLESS_ATTEMPTS = 3
_WITHOUT_NOISE = {"privacy.epsilon": None}
"""Every method can be resolved so."""


@dataclass(frozen=True)
class _Remote:
    """Sites that run elsewhere, and are known by name alone."""

    settings: dict[str, Any]
    roster: Roster

    def only(self, names: list[str]) -> Self:
        """The run's own roster decides who is asked. A site that is gone counts as absent."""
        if not set(names) & set(self.roster.sites):
            raise InputError(
                f"'{self.roster.name}' has none of this run's sites, {first_few(names)}. "
                "Give the run's own with --superlink."
            )
        return self

    def _say_what_is_unseen(self, listener: Listener) -> None:
        if len(self.roster.sites) > 1:
            listener.note(
                "Sites cannot see each other's images, so this run cannot look for copies between "
                "them. One site may be tested on a picture that another trained on."
            )


@dataclass(frozen=True)
class OnGrid(_Remote):
    """For a ServerApp that is running already, and starts a run by itself."""

    drive: Drive

    @classmethod
    def open(cls, drive: Drive, options: Options) -> Self:
        return cls(*_federation(options), drive)

    def run(
        self, workspace: Workspace, run_id: str, settings: Settings, device: str, listener: Listener
    ) -> None:
        self._say_what_is_unseen(listener)
        self.drive(workspace, run_id, settings, listener)


@dataclass(frozen=True)
class Deployed(_Remote):
    control: Control
    advice: str
    """For when no SuperLink answers."""
    keyless: Sequence[str] = ()

    @classmethod
    def open(cls, options: Options) -> Self:
        if options.deployment:
            advice = "Start it with 'fedsim deploy serve', on this machine."
            deployment = Deployment.open(options.deployment)
            keyless = [site for site, key in deployment.read().sites.items() if not key]
            return cls(*_federation(options), Control.of(deployment), advice, keyless)
        advice = "Start it; or, for one that 'fedsim deploy serve' runs, give its folder."
        return cls(*_federation(options), Control(str(options.superlink)), advice)

    def run(
        self, workspace: Workspace, run_id: str, settings: Settings, device: str, listener: Listener
    ) -> None:
        """A ServerApp that dies, as it does with its SuperLink, is submitted again."""
        if device != "auto":
            raise InputError("Each site chooses its own device. Leave out --device.")
        try:
            self.control.nodes()
        except ControlError as error:
            raise InputError(f"{error} {self.advice}") from error
        if self.keyless:
            listener.note(
                f"No key has been entered for {first_few(self.keyless)}. A site can connect "
                "once you have entered its key with 'fedsim deploy add --key'."
            )
        self._say_what_is_unseen(listener)
        fruitless = 0
        while True:
            before = workspace.load(run_id).steps
            if self._attempt(workspace, run_id, listener):
                return
            fruitless = fruitless + 1 if workspace.load(run_id).steps == before else 0
            if fruitless == _FRUITLESS_ATTEMPTS:
                raise RunError("The ServerApp keeps ending early. See the SuperLink's log.")
            listener.note("The ServerApp has ended early. The run goes on from its last step.")
            self._await_superlink(listener)

    def _attempt(self, workspace: Workspace, run_id: str, listener: Listener) -> bool:
        """Whether the run has finished."""
        listener.working("Starting on the SuperLink")
        with Attempt.submit(workspace.run_folder(run_id)) as attempt:
            config = {"workspace": str(workspace.folder), "resume": run_id}
            try:
                self.control.stop(run_id)
                flower_run = self.control.start({**config, "attempt": attempt.token})
                return self._follow(attempt, flower_run, listener)
            except ControlError:
                return False
            except SiteInputError as error:
                error.add_note("Ask the site: its own log has the details and the fix.")
                raise
            finally:
                if not attempt.finished:
                    with suppress(ControlError):
                        self.control.stop(run_id)
                    attempt.is_driven(_STOP_SECONDS)

    def _follow(self, attempt: Attempt, flower_run: int, listener: Listener) -> bool:
        deadline = time.monotonic() + _START_SECONDS
        while not attempt.began:
            ending = self.control.ending(flower_run)
            attempt.replay(listener)
            if not attempt.began and (ending or time.monotonic() > deadline):
                raise RunError(f"The SuperLink did not start the run: {ending or 'it is pending'}")
            time.sleep(0 if attempt.began else _ASK_SECONDS)
        driven = True
        while driven and not attempt.finished:
            time.sleep(_POLL_SECONDS)
            driven = attempt.is_driven()
            attempt.replay(listener)
        with suppress(ControlError):
            if not attempt.finished and self.control.ending(flower_run) == "stopped":
                raise RunError("The run was stopped at the SuperLink.")
        return attempt.finished

    def _await_superlink(self, listener: Listener) -> None:
        listener.working(f"Waiting for the SuperLink at {self.control.address}")
        deadline = time.monotonic() + _RETURN_SECONDS
        while True:
            time.sleep(_ASK_SECONDS)
            try:
                self.control.nodes()
                return
            except ControlError as error:
                if time.monotonic() > deadline:
                    raise RunError(f"{error} {self.advice}") from error


def _federation(options: Options) -> tuple[dict[str, Any], Roster]:
    """A deployment says who the sites are. Without one, the data folder or the demo does."""
    if options.deployment is None:
        listed = Embedded.open(options)
        return _in_force(listed.settings, options), listed.roster
    deployment = Deployment.open(options.deployment)
    record = deployment.read()
    if options.data or options.demo or options.cache:
        raise InputError(
            f"The sites of {deployment.folder} have their own data and caches. "
            "Leave out --data, --demo and --cache."
        )
    if not record.sites:
        raise InputError(f"{deployment.folder} has no site. Let one in with 'fedsim deploy add'.")
    return _in_force(record.settings, options), record.roster()


def _in_force(settings: dict[str, Any], options: Options) -> dict[str, Any]:
    """A deployment's settings are for every run, so this one's method may have no use for some."""
    settings = deployed(settings)
    known = flatten(resolve_settings(planned(settings | _WITHOUT_NOISE)).model_dump())
    idle = known.keys() - acting(settings | options.values, options.preset or "default")
    return {key: value for key, value in settings.items() if key not in idle}
