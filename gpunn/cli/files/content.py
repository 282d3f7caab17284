"""Unpacking a file's bytes, and decoding its text."""

import codecs
import gzip
import io
import shutil
import zipfile
import zlib
from pathlib import Path

import chardet

from gpunn.errors import InputError

MAX_UNPACKED = 2**30  # bytes; a small archive must not be able to fill the memory
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "cp1252"]  # any other must be named
_GZIP_SIGNATURE = b"\x1f\x8b"
_ZIP_SIGNATURE = b"PK\x03\x04"


def unpacked(path: Path) -> bytes:
    """Return the file's bytes, or those of the one file that it packs. A workbook stays packed."""
    name = path.name
    content = path.read_bytes()
    try:
        if content.startswith(_GZIP_SIGNATURE):
            content = _gunzipped(name, content)
        if _is_archive(name, content):
            content = _unzipped(name, content)
        if _is_archive(name, content):
            raise InputError(f"{name} is an archive within an archive. Unpack it first.")
    except (OSError, EOFError, RuntimeError, zlib.error, zipfile.BadZipFile) as error:
        raise InputError(f"{name} cannot be unpacked ({error}). Pack it again.") from None
    return content


def is_workbook(name: str, content: bytes) -> bool:
    if not content.startswith(_ZIP_SIGNATURE):
        return False
    return "xl/workbook.xml" in _open_zip(name, content).namelist()


def as_utf8(name: str, content: bytes, encoding: str | None) -> tuple[bytes, str]:
    """Return the text as UTF-8, and the name of the encoding that it was in.

    Every line of the result ends in a line feed, and blank lines at the end are left off.
    """
    detected = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)
    not_text = InputError(
        f"{name} is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}, or holds NUL "
        "bytes. Save it as CSV or .xlsx, or name its encoding with --encoding."
    )
    utf8 = io.BytesIO()
    try:
        encoding = codecs.lookup(encoding or detected["encoding"] or "utf-8").name
        decoded = io.TextIOWrapper(io.BytesIO(content), encoding)
        shutil.copyfileobj(decoded, codecs.getwriter("utf-8")(utf8))
    except (UnicodeError, LookupError):
        raise not_text from None
    text = utf8.getvalue().removeprefix(codecs.BOM_UTF8)
    if b"\0" in text:
        raise not_text
    if not text.endswith(b"\n") or text.endswith(b"\n\n"):
        text = text.rstrip(b"\n") + b"\n"
    return text, encoding


def check_size(name: str, size: int) -> None:
    if size > MAX_UNPACKED:
        raise InputError(
            f"{name} unpacks to more than the limit of {MAX_UNPACKED / 2**30:g} GiB. If you trust "
            "it, unpack it yourself or save it as CSV: a plain file has no limit."
        )


def _gunzipped(name: str, content: bytes) -> bytes:
    # gzip states no size that can be trusted, so a first pass measures it and keeps nothing.
    with gzip.open(io.BytesIO(content)) as file:
        while file.read(2**22):
            check_size(name, file.tell())
    return gzip.decompress(content)


def _is_archive(name: str, content: bytes) -> bool:
    return content.startswith(_ZIP_SIGNATURE) and not is_workbook(name, content)


def _open_zip(name: str, content: bytes) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(io.BytesIO(content))
    check_size(name, sum(entry.file_size for entry in archive.infolist()))
    return archive


def _unzipped(name: str, content: bytes) -> bytes:
    archive = _open_zip(name, content)
    files = [
        entry
        for entry in archive.infolist()
        if not entry.is_dir() and not Path(entry.filename).name.startswith(".")
    ]
    if len(files) != 1:
        raise InputError(f"{name} holds {len(files)} files. Unpack it, and name the one to read.")
    with archive.open(files[0]) as file:
        return file.read(files[0].file_size)  # The size that was checked is all that is read.
