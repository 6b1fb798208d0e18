"""Where a site runs, and what it allows. A deployed one has a kit, with its file and its key."""

import math
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from fedsim.errors import InputError
from fedsim.fingerprints import fingerprint
from fedsim.hosting.addresses import Address
from fedsim.hosting.sources import deployed, model_path, named_models, planned
from fedsim.methods.own import own_method
from fedsim.methods.registry import CAVEATS, KEEPING
from fedsim.methods.resolving import read_settings, resolve_settings
from fedsim.settings.files import explain, flatten, read_toml
from fedsim.settings.sections import Settings
from sites.cache.folder import cache_folder
from sites.catalogue.spec import SiteSpec
from sites.client import ledger, memo
from sites.privacy.account import Account, AccountError
from sites.privacy.policy import OF_A_SIMULATION, Policy

FILE_NAME = "site.toml"
KEY_NAME = "site.key"


class NotAllowedError(InputError):
    """A run names a model or a column that the site has not listed."""


class Host(BaseModel):
    """A simulated site needs no more: it allows every run, and keeps no ledger."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    site: SiteSpec
    device: str = "auto"
    cache: Path | None = None
    lock: Path | None = None
    """Sites that name the same file work one at a time."""
    privacy: Policy = OF_A_SIMULATION

    @classmethod
    def open(cls, node_config: Mapping[str, Any]) -> Self:
        """From `site` (a `SiteSpec` as JSON), `device` and `cache`."""
        site = SiteSpec.model_validate_json(node_config["site"])
        return cls(site=site, device=node_config["device"], cache=node_config["cache"])

    def resolve(self, settings: Mapping[str, Any]) -> Settings:
        """A run's settings, as this site will use them."""
        return memo.settings_of(settings)

    def account(self) -> Account:
        own = fingerprint(self.site.name)[:16]
        return Account(cache_folder(self.cache) / "accounts" / own, self.privacy)


class _SiteFile(Host):
    format: Literal[1]
    server: Address
    privacy: Policy = Policy()
    subgroups: list[str] = []
    """The columns of its table that a run may ask for scores by. Their values then leave."""
    models: dict[str, str] = {}
    """What the server may name, and what this site then loads."""
    settings: dict[str, Any] = {}
    """Those that the federation plans to use. A dry run and `check` go by them."""


class Kit(_SiteFile):
    """Its paths are absolute."""

    folder: Path

    @classmethod
    def open(cls, node_config: Mapping[str, Any]) -> Self:
        """The folder under `kit`. `data`, `cache` and `device` overrule what its file says."""
        folder = kit_folder(Path(node_config["kit"]))
        path, file = folder / FILE_NAME, _read(folder)
        if "peers" in file.site.model_fields_set:
            raise InputError(f"{path}: a deployed site reads no other's data. Remove site.peers.")
        data = _within(folder, node_config.get("data") or file.site.path)
        if not data.is_dir():
            raise InputError(
                f"The site's data, {data}, is not a folder. "
                f"Give it with --data, or as path under [site] in {path}."
            )
        cache = node_config.get("cache") or file.cache
        placed = {
            "folder": folder,
            "site": file.site.model_copy(update={"path": data}),
            "device": node_config.get("device") or file.device,
            "cache": _within(folder, cache) if cache else None,
            "lock": _within(folder, file.lock) if file.lock else None,
            "models": {_label(name): _anchored(folder, at) for name, at in file.models.items()},
        }
        return cls.model_validate(dict(file) | placed)

    @property
    def key(self) -> Path:
        return self.folder / KEY_NAME

    @property
    def authority(self) -> Path:
        return self.folder / "ca.crt"

    @property
    def state(self) -> Path:
        return self.folder / "state"

    def account(self) -> Account:
        return account_of(self.folder, self.privacy)

    def resolve(self, settings: Mapping[str, Any]) -> Settings:
        """If they are allowed, and with this site's source in place of each model's name."""
        own = self._allowed(read_settings(self._with_own_sources(settings)))
        self.privacy.check(own.privacy)
        return own

    def plan(self) -> dict[str, Any]:
        """The same for the kit's own `settings`, by dotted name."""
        # Sources first: to see which settings act is to run the method's file.
        values = planned(deployed(self._with_own_sources(self.settings)))
        self._allowed(resolve_settings(values))
        return values

    def _with_own_sources(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        flat = flatten(settings)
        tag = flat.get("zero_shot.weights")
        for key, name in named_models(flat).items():
            if not isinstance(name, str) or _label(name) not in self.models:
                raise NotAllowedError(
                    f"The run has {key} = {_label(name)!r}. To allow that, list it with its source "
                    f"under [models] in {self.folder / FILE_NAME}."
                )
            flat[key] = self.models[_label(name)]
        if tag and tag != flat["zero_shot.weights"] and flat.get("zero_shot.model"):
            from fedsim.backbone import exact_name

            # A tag also says which activation its weights need. The site's file of them does not.
            clip = resolve_settings(planned(flat)).zero_shot
            flat["zero_shot.model"] = exact_name(clip.model_copy(update={"weights": tag}))
        return flat

    def _allowed(self, settings: Settings) -> Settings:
        if settings.method in KEEPING:
            raise NotAllowedError(f"{CAVEATS[settings.method]} No hospital's site runs it.")
        for column in settings.subgroups:
            if column not in self.subgroups:
                raise NotAllowedError(
                    f"The run asks for scores by the column {column!r}. To let its values leave, "
                    f"list it under subgroups in {self.folder / FILE_NAME}."
                )
        return settings


def kit_folder(path: Path) -> Path:
    folder = path.expanduser().resolve()
    if not (folder / FILE_NAME).is_file():
        raise InputError(
            f"{folder} holds no {FILE_NAME}. Give the kit's folder, as the server's operator "
            "made it with 'fedsim deploy init'."
        )
    return folder


def account_of(kit: Path, policy: Policy | None = None) -> Account:
    """Raises if it shows less than the ledger does, as when it is lost or an older copy."""
    policy = policy or _read(kit).privacy
    account, name = Account(_within(kit, policy.account), policy), policy.account.as_posix()
    noisy = (entry.spent for entry in ledger.read(kit) if not isinstance(entry, int))
    sent = math.fsum(s.cost for s in noisy if s and s.account == name and not s.repeated)
    charges = (charge for own in account.allowances().values() for charge in own.charges)
    if sent > math.fsum(charge.cost for charge in charges):
        raise AccountError(
            f"The ledger shows that this site has spent more than its account, {account.folder}, "
            "has on record. Restore that folder from a backup made after the last run."
        )
    return account


def _read(kit: Path) -> _SiteFile:
    try:
        return _SiteFile.model_validate(read_toml(kit / FILE_NAME))
    except ValidationError as error:
        raise InputError(f"{kit / FILE_NAME}: {explain(error)}. Correct the file.") from error


def _label(name: object) -> str:
    """A method's file goes by its name, wherever the server keeps it. Sites compare its content."""
    own = own_method(name)
    return f"{PureWindowsPath(own.file).name}:{own.name}" if own and own.file else str(name)


def _within(folder: Path, path: Path | str) -> Path:
    return (folder / Path(path).expanduser()).resolve()


def _anchored(folder: Path, source: str) -> str:
    """A path made absolute. A hub's name stays as it is."""
    found = model_path(source, folder)
    return f"{found[0]}{found[1]}" if found else source
