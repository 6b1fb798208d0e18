"""Tell a file's format from its first bytes, and list the files that make up a scan."""

import gzip
import re
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
IMAGE_SUFFIXES = frozenset(
    {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", *DICOM_SUFFIXES}
    | {".hdr", ".hdr.gz", ".nii", ".nii.gz", ".mha", ".mhd", ".nhdr", ".nrrd"}
)
"""Names that promise an image. A .hdr stands for its pair, so .img is not among them."""
VOXEL_SUFFIXES = (".raw", ".raw.gz", ".zraw")
"""What lies beside a .mhd or .nhdr."""

GZIP = b"\x1f\x8b\x08"
_HEAD_BYTES = 540
_SIGNATURES = {
    "PNG": (b"\x89PNG\r\n\x1a\n",),
    "JPEG": (b"\xff\xd8\xff",),
    "TIFF": (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
    "NRRD": (b"NRRD000",),
}
_METAIMAGE = re.compile(rb"\A\w+ *=.*^NDims *= *\d|\ANDims *= *\d", re.DOTALL | re.MULTILINE)
_DATA_FILE = re.compile(r"(?:data ?file:(?!=)|ElementDataFile *=)(.*)")
_MOST_TEXT_BYTES = 2**22
_BMP_HEADER_SIZES = {12, 40, 52, 56, 64, 108, 124}
_CLUTTER = {"__macosx", "desktop.ini", "thumbs.db"}


class TextHeader(NamedTuple):
    """Of NRRD or MetaImage."""

    lines: list[str]
    size: int
    """In bytes."""
    data_file: str | None
    """As the header names it. None if the voxels follow the header."""

    def beside(self, path: Path) -> Path | None:
        """The data file. A header must not lead to files elsewhere on the machine."""
        name = (self.data_file or "").removeprefix("./")
        plain = name and not re.search(r"[/\\:\0]", name)
        return file if plain and (file := path.parent / name).is_file() else None


def text_header(path: Path) -> TextHeader:
    lines, data_file = list[str](), None
    with path.open("rb") as file:
        while line := file.readline(_MOST_TEXT_BYTES - file.tell()):
            lines.append(text := line.decode(errors="replace").strip())
            if named := _DATA_FILE.match(text):
                data_file = None if named[1].strip().upper() == "LOCAL" else named[1].strip()
            if text.startswith("ElementDataFile") or (not text and lines[0].startswith("NRRD")):
                break
        return TextHeader(lines, file.tell(), data_file)


def detect_format(path: Path) -> str | None:
    """PNG, JPEG, TIFF, BMP, DICOM, NIfTI, NRRD or MetaImage; None for any other or unreadable path.

    Both halves of a .hdr/.img pair are NIfTI. DICOM includes objects that hold no image.
    """
    head = _head(path)
    # First, because DICOM's preamble may itself be a valid TIFF header.
    if head[128:132] == b"DICM":
        return "DICOM"
    # Bare voxels can look like any signature, so the header beside them decides.
    if len(pair := _pair(path)) == 2 and _is_nifti(_head(pair[0])):
        return "NIfTI"
    if path.suffix.lower() in VOXEL_SUFFIXES and _has_text_header(path):
        return None
    if _METAIMAGE.search(head):
        return "MetaImage"
    for name, signatures in _SIGNATURES.items():
        if head.startswith(signatures):
            return name
    if head.startswith(b"BM") and int.from_bytes(head[14:18], "little") in _BMP_HEADER_SIZES:
        return "BMP"
    if _is_nifti(head):
        return "NIfTI"
    return "DICOM" if _is_bare_dicom(head) else None


def scan_files(path: Path) -> list[Path]:
    """The sorted files of a scan: the file, a header with its voxels, or a folder's DICOM."""
    if path.is_dir():
        return [file for file in folder_files(path) if detect_format(file) == "DICOM"]
    match detect_format(path):
        case "NIfTI" if len(pair := _pair(path)) == 2:
            return pair
        case "NRRD" | "MetaImage" if voxels := text_header(path).beside(path):
            return sorted([path, voxels])
    return [path]


def folder_files(folder: Path) -> list[Path]:
    """The sorted files at any depth, without those that operating systems leave behind."""
    files, folders = [], [folder]
    # `rglob` would pass over a folder that it may not read, and with it over slices.
    while folders:
        for entry in folders.pop().iterdir():
            if entry.name.startswith(".") or entry.name.lower() in _CLUTTER:
                continue
            if entry.is_file():
                files.append(entry)
            elif entry.is_dir() and not entry.is_symlink():
                folders.append(entry)
    return sorted(files, key=lambda file: file.parts)  # Windows would ignore letter case.


def _head(path: Path) -> bytes:
    """The first bytes; unpacked if they are gzip of NIfTI, the one format that is read packed."""
    try:
        if not path.is_file():
            return b""
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        if head.startswith(GZIP):
            with gzip.open(path) as packed:
                unpacked = packed.read(_HEAD_BYTES)
            return unpacked if _is_nifti(unpacked) else b""
    except (OSError, EOFError, zlib.error):
        return b""
    return head


def _pair(path: Path) -> list[Path]:
    """The halves that exist, header first, if the name is that of a .hdr/.img pair."""
    name = path.name[:-3] if path.name.lower().endswith(".gz") else path.name
    stem, suffix = name[:-4], name[-4:].lower()
    if suffix not in (".hdr", ".img"):
        return []
    halves = []
    for half in (".hdr", ".img"):
        endings = (half, half + ".gz", half.upper(), half.upper() + ".GZ")
        names = [path] if half == suffix else [path.with_name(stem + end) for end in endings]
        halves += [file for file in names if file.is_file()][:1]
    return halves


def _has_text_header(path: Path) -> bool:
    return any(path.with_suffix(suffix).is_file() for suffix in (".mhd", ".nhdr", ".MHD", ".NHDR"))


def _is_nifti(head: bytes) -> bool:
    """A header starts with its own size: 348 in NIfTI-1 and Analyze, 540 in NIfTI-2."""
    sizes = {int.from_bytes(head[:4], "little"), int.from_bytes(head[:4], "big")}
    return len(head) >= 348 and bool(sizes & {348, 540})


def _is_bare_dicom(head: bytes) -> bool:
    """Without a preamble, a file starts at a low element of the meta or the identifying group."""
    if len(head) < 16:
        return False
    for order in "<>":
        group, element, length = struct.unpack(f"{order}HHI", head[:8])
        explicit = head[4:6] in (b"CS", b"DA", b"OB", b"SH", b"SQ", b"TM", b"UI", b"UL")
        if group in (2, 8) and element <= 0x20 and (explicit or 0 < length <= 256):
            return True
    return False
