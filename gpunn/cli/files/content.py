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
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "cp1252"]
_TELLING_BYTES = 2**20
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
    telling = _telling_part(content)
    guess = chardet.detect(telling, max_bytes=len(telling) + 1, include_encodings=_ENCODINGS)
    found = encoding or guess["encoding"] or "utf-8"
    try:
        found = codecs.lookup(found).name
        if found not in ("ascii", "utf-8"):
            content = content.decode(found).encode()
    except (UnicodeError, LookupError):
        raise not_text(name, encoding) from None
    if b"\0" in content:
        raise not_text(name, encoding)
    if b"\r" in content:
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if not content.endswith(b"\n") or content.endswith(b"\n\n"):
        content = content.rstrip(b"\n") + b"\n"
    return content.removeprefix(codecs.BOM_UTF8), found


def not_text(name: str, encoding: str | None) -> InputError:
    return InputError(
        f"{name} is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}, or holds NUL "
        "bytes. Save it as CSV or .xlsx, or name its encoding with --encoding."
    )


def line_blocks(content: bytes, start: int, size: int) -> list[slice]:
    """From `start` on, pieces of about `size` bytes that end where a line does."""
    blocks = []
    while start < len(content):
        blocks.append(slice(start, start := content.find(b"\n", start + size) + 1 or len(content)))
    return blocks


def check_size(name: str, size: int) -> None:
    if size > MAX_UNPACKED:
        raise InputError(
            f"{name} unpacks to more than the limit of {MAX_UNPACKED / 2**30:g} GiB. If you trust "
            "it, unpack it yourself or save it as CSV: a plain file has no limit."
        )


def _telling_part(content: bytes) -> bytes:
    """The first piece with more than ASCII in it: ASCII says nothing of an encoding."""
    pieces = (content[block] for block in line_blocks(content, 0, _TELLING_BYTES))
    return next((piece for piece in pieces if not piece.isascii()), content[:_TELLING_BYTES])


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
