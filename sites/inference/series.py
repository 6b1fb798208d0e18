"""Which series of a DICOM study a model is asked about: the kind that it learnt from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from fedsim.errors import InputError, first_few
from fedsim.io.export import ModelManifest
from sites.imaging.dicom.headers import DicomHeader, best_series, is_numbered


@dataclass(frozen=True)
class SeriesRule:
    wanted: tuple[str, ...] = ()
    """Numbers, UIDs or parts of descriptions, of which any one will do."""
    or_only: bool = True
    """Whether a study's only series will do too, as it did at a site that had no rule."""
    own: bool = True
    """Whether it is the model's, and not the user's."""

    @classmethod
    def of(cls, model: ModelManifest, given: Sequence[str] = ()) -> Self:
        if not all(text.strip() for text in given):
            raise InputError("--series is empty. Give a series' number, UID or description.")
        if given:
            return cls(tuple(given), or_only=False, own=False)
        rules = list(model.files.series.values()) if model.files else []
        wanted = list(dict.fromkeys(filter(None, rules)))
        if len(wanted) > 1:  # One site's number may be another series at the next.
            wanted = [rule for rule in wanted if not is_numbered(rule)]
        return cls(tuple(wanted), None in rules or not wanted)

    def choose(self, study: Sequence[DicomHeader], *, volumes: bool) -> list[int]:
        """Places in `study`: several views, but one volume. Raises ValueError with the cause."""
        found = sorted({place for rule in self.wanted for place in best_series(study, rule)})
        if not found and not self.or_only:
            whose = "The model learnt from" if self.own else "You asked for"
            raise ValueError(
                f"holds no series {' or '.join(map(repr, self.wanted))}, only {_names(study)}. "
                f"{whose} that one. If it has another name here, give that with --series."
            )
        found = found or list(range(len(study)))
        if volumes and len(found) > 1:
            raise ValueError(
                f"holds {len(found)} series of one study, and nothing says which kind the model "
                f"learnt from: {_names([study[place] for place in found])}. Choose one by its "
                "number, UID or description, with --series."
            )
        return found


def series_name(header: DicomHeader) -> str | None:
    """Its number and description, as far as it has them."""
    return f"{header.series_number} {header.series_description}".strip() or None


def _names(study: Sequence[DicomHeader]) -> str:
    return first_few((f"'{series_name(each) or each.series_uid}'" for each in study), 8)
