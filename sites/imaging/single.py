"""Hand one file to the reader of its format."""

from pathlib import Path

from fedsim.errors import InputError
from sites.imaging.dicom.files import open_header
from sites.imaging.dicom.headers import is_image, object_name
from sites.imaging.dicom.scans import read_dicom
from sites.imaging.formats import GZIP, detect_format
from sites.imaging.guard import reading
from sites.imaging.nifti import read_nifti
from sites.imaging.pictures.plain import read_picture
from sites.imaging.scan import Scan

_ZIP = b"PK\x03\x04"
_OTHER_PICTURES = {
    "a WebP picture": b"WEBP",
    "a GIF": b"GIF8",
    "a HEIC picture": b"ftyphei",
    "an AVIF picture": b"ftypavi",
    "a JPEG 2000 picture outside DICOM": b"jP  \r\n",
}
_PACKED_NIFTI = (".nii.gz", ".hdr.gz", ".img.gz")


def read_file(path: Path, volume: int | None, use_window: bool) -> Scan:
    with reading(path):
        match detect_format(path):
            case None:
                raise _unknown(path)
            case "NIfTI":
                return read_nifti(path, volume)
            case "DICOM":
                header = open_header(path)
                if not is_image(header):
                    raise InputError(
                        f"{path} is DICOM but not an image: it is "
                        f"{object_name(header) or 'damaged, or of an unknown kind'}. Leave it out."
                    )
                return read_dicom(path, {path: header}, volume, use_window)
            case picture:
                return read_picture(path, picture)


def _unknown(path: Path) -> InputError:
    """Says why no format was found. A missing or forbidden file raises its own error."""
    path.stat()
    if path.is_file():
        with path.open("rb") as file:
            head = file.read(12)
        if not head:
            return InputError(f"{path} is empty. Copy it again, or leave it out.")
        for name, signature in _OTHER_PICTURES.items():
            if signature in head:
                return InputError(f"{path} is {name}, which is not read. Save it as PNG.")
        if head.startswith((GZIP, _ZIP)) and not path.name.lower().endswith(_PACKED_NIFTI):
            return InputError(f"{path} is a gzip or zip archive. Unpack it first.")
    if path.name.lower().endswith((".img", ".img.gz")):
        return InputError(
            f"{path} is half of a .hdr/.img pair. Put the .hdr file of the same name beside it."
        )
    return InputError(
        f"{path} is damaged, or is not a PNG, JPEG, TIFF, BMP, DICOM or NIfTI image. "
        "Replace it, or leave it out."
    )
