"""An Excel workbook as CSV, so that titles, gaps and spellings are handled in one place."""

import csv
import io
import re
import warnings
import zipfile
from typing import Any

from gpunn.cli.files.content import check_size
from gpunn.errors import InputError

# The XML of a cell that has a formula and no stored result.
_NO_RESULT = re.compile(rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f[^<]*</f>(?:<v ?/>|<v></v>)?</c>')


def as_csv(name: str, content: bytes, decimal: str) -> tuple[bytes, str, set[int]]:
    """Return the first sheet that shows anything as CSV, with a line for each row.

    Also return a note of which sheet that was, and the positions of the columns that hold floats.
    """
    try:
        import openpyxl
    except ImportError:
        raise InputError("Reading .xlsx needs openpyxl: install gpunn's excel extra.") from None
    try:
        with warnings.catch_warnings(action="ignore"):  # openpyxl warns of styles that it lacks.
            book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            for sheet in sheets:
                rows, float_columns = _rows(name, sheet, decimal)
                if any(rows):
                    _check_formulas(name, content)
                    note = f"sheet {sheet.title!r} of {len(sheets)}"
                    return _padded_csv(name, rows), note, float_columns
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its XML and ZIP readers raise.
        raise InputError(f"{name} is a damaged workbook ({error}). Save it again.") from None
    raise InputError(f"{name} is empty.")


def _rows(name: str, sheet: Any, decimal: str) -> tuple[list[list[str]], set[int]]:
    def as_text(cell: Any) -> str:
        text = "" if cell is None else " ".join(str(cell).splitlines())
        return text.replace(".", decimal) if isinstance(cell, float) else text

    sheet.reset_dimensions()  # Some programs state them wrongly.
    rows = []
    float_columns = set()
    size = 0
    for row in sheet.iter_rows(values_only=True):
        cells = [as_text(cell) for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        rows.append(cells)
        float_columns |= {index for index, cell in enumerate(row) if isinstance(cell, float)}
        size += len(row) + sum(map(len, cells))
        check_size(name, size)
    return rows, float_columns


def _check_formulas(name: str, content: bytes) -> None:
    """A program that writes a formula stores no result, and openpyxl would call the cell empty."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        for entry in archive.namelist():
            if "worksheets/" in entry and (cell := _NO_RESULT.search(archive.read(entry))):
                raise InputError(
                    f"Cell {cell[1].decode()} of {name} has a formula that was never worked out. "
                    "Open the workbook in a spreadsheet program, and save it."
                )


def _padded_csv(name: str, rows: list[list[str]]) -> bytes:
    while not rows[-1]:  # Formatting alone can add empty rows to a sheet.
        rows.pop()
    width = max(map(len, rows))
    check_size(name, width * len(rows))
    padded = (row + [""] * (width - len(row)) for row in rows)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(padded)
    return text.getvalue().encode()
