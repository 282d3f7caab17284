"""A file's bytes, unpacked, and its text as UTF-8."""

import codecs
import gzip
import io
import zipfile
import zlib
from pathlib import Path

import chardet

from gpunn.errors import InputError

MAX_UNPACKED = 2**30
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]
_GZIP, _ZIP = b"\x1f\x8b", b"PK\x03\x04"


def unpacked(path: Path) -> bytes:
    """What is in the file, or in the one file that it packs. A workbook stays packed."""
    content = path.read_bytes()
    try:
        if content.startswith(_GZIP):
            content = _gunzipped(path.name, content)
        if content.startswith(_ZIP):
            content = _unzipped(path.name, content)
        if content.startswith(_ZIP) and not is_workbook(path.name, content):
            raise InputError(f"{path.name} is an archive within an archive. Unpack it first.")
    except (OSError, EOFError, RuntimeError, zlib.error, zipfile.BadZipFile) as error:
        raise InputError(f"{path.name} cannot be unpacked ({error}). Pack it again.") from None
    return content


def is_workbook(name: str, content: bytes) -> bool:
    return content.startswith(_ZIP) and "xl/workbook.xml" in _archive(name, content).namelist()


def as_utf8(name: str, content: bytes, encoding: str | None) -> tuple[bytes, str]:
    """The text with line feeds for line ends, and the encoding that it was in."""
    found = encoding or (
        chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)[
            "encoding"
        ]
        or "utf-8"
    )
    try:
        found = codecs.lookup(found).name
        if found != "utf-8" or not content.isascii():
            content = content.decode(found).encode()
    except (UnicodeError, LookupError) as error:
        if encoding:
            message = f"{name} cannot be read as {encoding} ({error}). Correct --encoding."
            raise InputError(message) from None
        content = b"\0"
    if b"\0" in content:
        raise InputError(
            f"{name} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV or .xlsx, or "
            "name its encoding with --encoding."
        )
    if b"\r" in content:
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if not content.endswith(b"\n") or content.endswith(b"\n\n"):
        content = content.rstrip(b"\n") + b"\n"
    return content.removeprefix(codecs.BOM_UTF8), found


def check_size(name: str, size: int) -> None:
    if size > MAX_UNPACKED:
        raise InputError(
            f"{name} unpacks to more than the limit of {MAX_UNPACKED / 2**30:g} GiB. If you trust "
            "it, unpack it yourself or save it as CSV: a plain file has no limit."
        )


def _gunzipped(name: str, content: bytes) -> bytes:
    with gzip.open(io.BytesIO(content)) as file:
        while file.read(2**22):  # measured first, since gzip states no size that can be trusted
            check_size(name, file.tell())
    return gzip.decompress(content)


def _archive(name: str, content: bytes) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(io.BytesIO(content))
    check_size(name, sum(entry.file_size for entry in archive.infolist()))
    return archive


def _unzipped(name: str, content: bytes) -> bytes:
    if is_workbook(name, content):
        return content
    archive = _archive(name, content)
    files = [e for e in archive.infolist() if not (e.is_dir() or Path(e.filename).name[0] == ".")]
    if len(files) != 1:
        raise InputError(f"{name} holds {len(files)} files. Unpack it, and name the one to read.")
    with archive.open(files[0]) as file:
        return file.read(files[0].file_size)  # never more than it declared
