"""One labelled image at a site."""

from dataclasses import dataclass
from datetime import date
from typing import Literal

from sites.patient_ids import patient_key

Split = Literal["train", "validation", "test"]

SPLITS: tuple[Split, ...] = ("train", "validation", "test")
SPLIT_NAMES: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
}


@dataclass(frozen=True)
class Case:
    file: str
    """From the site's folder, with forward slashes."""
    label: str
    patient_id: str = ""
    """As the site spelt it. Blank where nothing says whose the case is."""
    acquired: date | None = None
    split: Split | None = None
    parts: tuple[str, ...] = ()
    """The files of a DICOM series picked out of a folder. `file` is then only its unique name."""
    mask: str = ""
    subgroups: tuple[tuple[str, str], ...] = ()
    """Column and value, where the run asks for the column and the cell is filled."""
    together: str = ""
    """What keeps cases on one side without saying whose they are, such as their study."""

    @property
    def patient(self) -> str:
        """Who must stay within one split. A case without an id is its own patient."""
        if self.patient_id:
            return f"id:{patient_key(self.patient_id)}"
        return f"with:{self.together}" if self.together else f"file:{self.file}"
