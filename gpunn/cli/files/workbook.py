"""An Excel workbook as CSV, so that titles, gaps and spellings are handled in one place."""

import csv
import io
import warnings
from typing import Any

from gpunn.cli.files.content import check_size
from gpunn.errors import InputError


def as_csv(name: str, content: bytes, decimal: str) -> tuple[bytes, str]:
    """The first sheet that shows anything, a line to a row; and a note of which that was."""
    try:
        import openpyxl
    except ImportError:
        raise InputError("Reading .xlsx needs openpyxl: install gpunn's excel extra.") from None
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles, which are nothing to us
            book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            for sheet in sheets:
                if any(rows := _rows(name, sheet, decimal)):
                    return _padded(name, rows), f"sheet {sheet.title!r} of {len(sheets)}"
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its XML and ZIP readers raise
        raise InputError(f"{name} is a damaged workbook ({error}). Save it again.") from None
    raise InputError(f"{name} is empty.")


def _rows(name: str, sheet: Any, decimal: str) -> list[list[str]]:
    def as_text(cell: Any) -> str:
        text = "" if cell is None else " ".join(str(cell).splitlines())
        return text.replace(".", decimal) if isinstance(cell, float) else text

    sheet.reset_dimensions()  # some programs state them wrongly
    rows, size = [], 0
    for row in sheet.iter_rows(values_only=True):
        cells = [as_text(cell) for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        rows.append(cells)
        check_size(name, size := size + len(row) + sum(map(len, cells)))
    return rows


def _padded(name: str, rows: list[list[str]]) -> bytes:
    width, text = max(map(len, rows)), io.StringIO()
    check_size(name, width * sum(map(bool, rows)))
    padded = (row + [""] * (width - len(row)) if row else row for row in rows)
    csv.writer(text, lineterminator="\n").writerows(padded)
    return text.getvalue().encode()
