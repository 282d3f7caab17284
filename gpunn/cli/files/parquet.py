"""Parquet files, which bring their own types."""

import io

import pandas as pd

from gpunn.cli.files.request import FileTable, Format, Wanted
from gpunn.errors import InputError
from gpunn.tables.levels import name_of
from gpunn.tables.spelling import Spelling


def read_parquet(name: str, content: bytes, wanted: Wanted, given: Format) -> FileTable:
    try:
        import pyarrow.parquet
    except ImportError:
        raise InputError("Reading Parquet needs PyArrow: install gpunn's parquet extra.") from None
    try:
        table = pyarrow.parquet.ParquetFile(io.BytesIO(content)).read()
        frame = table.to_pandas(integer_object_nulls=True)
    except (OSError, ValueError) as error:
        raise InputError(f"{name} is a damaged Parquet file ({error}). Write it again.") from None
    if wanted_levels := [level for level in frame.index.names if level in wanted.names]:
        frame = frame.reset_index(wanted_levels)
    frame = frame.reset_index(drop=True)
    places = wanted.places([str(column) for column in frame.columns], name, given)
    marks = Spelling(missing=tuple(given.missing))

    def column(index: int) -> pd.Series:
        cells = frame.iloc[:, index]
        if marks.missing:
            gaps = [value for value in cells.unique() if marks.marks_missing(name_of(value))]
            cells = cells.mask(cells.isin(gaps))
        return cells.astype("category") if index in places.categories else cells

    X = pd.DataFrame({key: column(index) for key, index in places.inputs.items()}, frame.index)
    y = pd.DataFrame({key: column(index) for key, index in places.targets.items()}, frame.index)
    kept = {
        key: ["" if pd.isna(cell) else str(cell) for cell in frame.iloc[:, index]]
        for key, index in places.kept.items()
    }
    spellings = dict.fromkeys([*X, *y], marks) if marks.missing else {}
    return FileTable(X, y, kept, spellings, ["Parquet"])
