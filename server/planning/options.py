"""What the user asked a run to be."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from fedsim.errors import InputError
from fedsim.hosting.addresses import is_address
from fedsim.methods.own import anchor_method
from fedsim.settings.files import anchor_backbone, read_toml


class Options(BaseModel, frozen=True, ser_json_inf_nan="strings"):
    """Paths are absolute. None leaves the choice to the run itself, or to the default."""

    data: Path | None = None
    demo: str | None = None
    preset: str | None = None
    values: dict[str, Any] = {}
    cache: Path | None = None
    superlink: str | None = None
    """HOST:PORT, or a deployment's folder. None for the embedded runtime."""
    guests: dict[str, Path] = {}
    """Sites that have joined from folders outside the federation's."""
    given: list[str] = []
    """The settings that must act: `values`, and those of the federation's or deployment's file.

    They are filled in when the run's settings are worked out.
    """

    @classmethod
    def gather(
        cls,
        settings: Mapping[str, Any] = {},
        flags: Mapping[str, Any] = {},
        config: Path | None = None,
        superlink: str | None = None,
        **fields: Any,
    ) -> Self:
        """The file `config` is overruled by single settings, and those by flags."""
        if fields.get("data") is not None and fields.get("demo") is not None:
            raise InputError("Give --data or --demo, not both.")
        values = {}
        if config is not None:
            table = read_toml(config)
            if isinstance(table.get("settings"), dict):  # As in federation.toml.
                table |= table.pop("settings")
            values = anchor_backbone(table, config.parent)
            if isinstance(values.get("method"), str):
                values["method"] = anchor_method(values["method"], config.parent)
        values |= anchor_backbone(settings, Path())
        values |= {name: value for name, value in flags.items() if value is not None}
        if isinstance(values.get("method"), str):
            values["method"] = anchor_method(values["method"])
        # NumPy's numbers and arrays, as a loop over seeds gives them, become Python's.
        values = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in values.items()}
        if superlink is not None and not is_address(superlink):
            if not Path(superlink).expanduser().is_dir():
                raise InputError(
                    f"--superlink needs HOST:PORT or the folder that 'fedsim deploy init' wrote, "
                    f"but got '{superlink}'."
                )
            superlink = str(Path(superlink).expanduser().resolve())
        folders = {k: v.expanduser().resolve() for k, v in fields.items() if isinstance(v, Path)}
        return cls(values=values, superlink=superlink, **fields | folders)

    def moved(self, now: "Options") -> Self:
        """With the places that are given `now`. A deployment's sites have their own."""
        gone = dict.fromkeys(["data", "demo", "cache"] if now.deployment else [])
        new = {key: place for key in ("data", "cache", "superlink") if (place := getattr(now, key))}
        return self.model_copy(update=gone | new)

    @property
    def deployment(self) -> Path | None:
        """The folder that says who the sites are, in place of a data folder or a demo."""
        return Path(self.superlink) if self.superlink and not is_address(self.superlink) else None

    def record(self) -> dict[str, Any]:
        return self.model_dump(mode="json", fallback=repr)
