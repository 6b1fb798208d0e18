"""One file from a web page, where advice about folders and options would be of no use."""

from pathlib import Path
from tempfile import TemporaryDirectory

from fedsim.errors import InputError
from sites.imaging import Scan
from sites.imaging.formats import detect_format
from sites.inference.inputs import find_inputs
from sites.inference.series import SeriesRule
from sites.inference.trained import TrainedModel


def read_upload(model: TrainedModel, name: str, content: bytes) -> tuple[Scan, str | None]:
    """The scan and its series. An InputError gives the cause alone.

    The readers need a file, so there is one, for this user alone, while they read.
    """
    with TemporaryDirectory() as folder:
        path = Path(folder, "upload")
        path.write_bytes(content)
        if not detect_format(path):
            raise InputError(f"{name} is damaged, or is not in a format that fedsim reads.")
        rule, volumes = SeriesRule.of(model.manifest), model.manifest.is_volume
        ((case, series, problem),) = find_inputs([path], rule, volumes=volumes).found
        try:
            if problem:
                raise InputError(problem)
            return model.read(case), series
        except InputError as error:
            cause = str(error).replace(str(path), "\0").partition(". ")[0].removesuffix(".")
            raise InputError(cause.replace("\0", name) + ".") from None
