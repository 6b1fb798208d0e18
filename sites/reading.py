"""Read and fingerprint a case, whether it is a file, a folder or files picked from a folder."""

from pathlib import Path

from fedsim.config import ImageSettings
from fedsim.errors import InputError
from fedsim.fingerprints import file_fingerprint, fingerprint
from sites.case import Case
from sites.imaging import Scan, read_scan
from sites.imaging.formats import scan_files


def read_case(root: Path, case: Case, settings: ImageSettings) -> Scan:
    use_window = settings.use_file_window and settings.window is None
    if not case.parts:
        return read_scan(root / case.file, volume=settings.volume, use_window=use_window)
    from sites.imaging.series import read_series  # It loads the DICOM libraries.

    files = [root / part for part in case.parts]
    return read_series(files, volume=settings.volume, use_window=use_window)


def case_fingerprint(root: Path, case: Case) -> str:
    """Of the content alone, so that renaming or moving files changes nothing."""
    path = root / case.file
    try:
        files = [root / part for part in case.parts] or scan_files(path)
        digests = sorted(map(file_fingerprint, files))
    except FileNotFoundError as error:
        raise InputError(
            f"{error.filename} does not exist. Restore the file, or correct its name."
        ) from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    return digests[0] if len(digests) == 1 else fingerprint(digests)


def mask_fingerprint(root: Path, case: Case) -> str:
    return case_fingerprint(root, Case(case.mask, case.label))
