"""A site's part in one run's secure sums: its key, and which sums it has helped to open."""

import secrets
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel, Field

from fedsim.errors import InputError
from fedsim.fingerprints import fingerprint
from fedsim.privacy.curator import Floats
from fedsim.privacy.masking import SumKey, Words, encoded
from fedsim.protocol import Summing
from sites.cache.entry import Entry


class SumError(InputError):
    """Two sums over different sites, set against each other, would show one site's numbers."""


class _Record(BaseModel):
    secret: str = Field(default_factory=lambda: secrets.token_hex(32))
    steps: dict[str, str] = {}
    """What the site has masked for each sum."""
    opened: dict[str, list[str]] = {}
    """For each step, the sites whose sum of it the server has."""


class Summer:
    def __init__(self, cache: Path, run: str, site: str) -> None:
        self._run, self._site = run, site
        self._entry = Entry(cache / "runs", f"{run}/{fingerprint(site)[:16]}/sums.json")
        if (record := self._entry.record(_Record)) is None:
            self._entry.save_record(record := _Record())
        self._record, self._key = record, SumKey(bytes.fromhex(record.secret))

    @property
    def public_key(self) -> str:
        return self._key.public

    def masked(self, summing: Summing, step: str, arrays: Mapping[str, Floats]) -> Words:
        """`step` names the numbers. The only site of a sum has nothing to hide behind."""
        context = self._context(summing)
        if self._record.steps.setdefault(context, step) != step:
            raise SumError("The server asked for other numbers under masks that were used before.")
        self._commit(summing, step, opens=not summing.hides)
        words = encoded(arrays)
        return self._key.masked(words, summing.keys.values(), context) if summing.hides else words

    def seed(self, summing: Summing) -> str:
        context = self._context(summing)
        if context not in self._record.steps:
            raise SumError("The server asked to open a sum in which this site has no part.")
        self._commit(summing, self._record.steps[context], opens=True)
        return self._key.seed(context)

    def _commit(self, summing: Summing, step: str, *, opens: bool) -> None:
        sites = sorted(summing.keys)
        if self._record.opened.get(step, sites) != sites:
            raise SumError(
                f"The server has this sum over {', '.join(self._record.opened[step])} already, "
                "and asks for it over other sites."
            )
        if opens:
            self._record.opened[step] = sites
        self._entry.save_record(self._record)

    def _context(self, summing: Summing) -> str:
        if summing.keys.get(self._site) != self.public_key:
            raise SumError("The server names another key for this site's secure sums than its own.")
        return fingerprint(self._run, summing.attempt, summing.keys)
