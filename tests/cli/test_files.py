import gzip
import io
import zipfile

import numpy as np
import pandas as pd
import pytest

import gpunn
from gpunn.cli.files.request import Format, Wanted
from gpunn.cli.files.table import read_file
from gpunn.tables.columns import Column
from gpunn.tables.spelling import Spelling

CLEAN = """\
price,town,sold,kind
1234.5,Zürich,2024-01-25,house
0.75,None,2024-02-03,flat
,Zürich,2023-12-01,flat
-2,"Paris, Texas",2024-03-04,house
"""
EXPECTED = {
    "price": [1234.5, 0.75, np.nan, -2],
    "town": ["Zürich", "None", "Zürich", "Paris, Texas"],
    "sold": list(pd.to_datetime(["2024-01-25", "2024-02-03", "2023-12-01", "2024-03-04"])),
    "kind": ["house", "flat", "flat", "house"],
}
EUROPEAN = """\
Sales report;;;

Price ;Town;Sold;KIND
1.234,50 €;Zürich;25.01.2024;house
0,75;None;03.02.2024;flat
;;;
n/a;ZÜRICH;01.12.2023;flat
(2,00);Paris, Texas;04.03.2024;house
"""


@pytest.fixture
def read(tmp_path):
    def read(content, wanted=None, **given):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        table = read_file(path, wanted or Wanted({"kind": None}), Format(**given))
        return pd.concat([table.X, table.y], axis=1)

    return read


def with_dates(pattern):
    text = CLEAN
    for day in EXPECTED["sold"]:
        text = text.replace(f"{day:%Y-%m-%d}", day.strftime(pattern))
    return text


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace(",", "\t").replace("\t Texas", ", Texas"),
        CLEAN.replace(",", ", ").replace(",  ", ", "),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("1234.5", '"$1,234.50"').replace("0.75", "75%"),
        CLEAN.replace("-2,", "2-,").replace("0.75", "\uff10.75").replace("flat\n,", "flat.\n,"),
        "# exported, by hand\n\n" + CLEAN.replace("flat\n,", "flat\n\n,,,\n,") + "# end\n",
        "sep=;\n" + EUROPEAN.replace("ZÜRICH", "Zürich"),
        *map(with_dates, ["%d/%m/%Y", "%m/%d/%y", "%d-%b-%Y", '"%B %d, %Y"', "%Y/%m/%d 00:00"]),
    ],
)
def test_files_as_people_save_them_read_the_same(read, content):
    frame = read(content)
    np.testing.assert_equal({name.lower(): frame[name].tolist() for name in frame}, EXPECTED)


def test_spellings_that_differ_in_case_are_one_level(read):
    assert read(EUROPEAN)["Town"].nunique() == 3
    assert read("x,kind\n1,a\n2,A\n")["kind"].tolist() == ["a", "A"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("x,kind\n", "no rows"),
        ("x,y\n1,2\n", "no column 'kind'. Its columns are 'x', 'y'"),
        ("x,x,kind\n1,2,a\n", "2 columns named 'x'"),
        (CLEAN + "1,a,b\n", "Line 6 .* has 3 cells"),
        (CLEAN.replace('"', ""), "Line 5 .* has 5 cells"),
        (CLEAN.replace("None", '"None'), "Line 3 .*quot"),
        (CLEAN + "Total,,,\n", "Line 6 .* totals"),
        ("x,kind\n" + "1.5,a\n" * 9 + "oops,b\n", "line 11, column 'x': 'oops' is not a number"),
        ('x,kind\n"1,234",a\n7,b\n', "line 2, column 'x'.*--decimal"),
        ("x;kind\n1.234;a\n7;b\n", "line 2, column 'x'.*--decimal"),
        ("x;kind\n1.234;a\n\n7;b\n", "line 2, column 'x'.*--decimal"),
        ("x,kind\n01/02/2024,a\n03/04/2024,b\n", "line 2, column 'x'.*--day-first"),
        ("x,kind\n13/02/2024,a\n03/14/2024,b\n", "line 3, column 'x'.*no month second"),
        ("x,kind\n24-01-15,a\n23-03-17,b\n", "line 2, column 'x'.*more than one order"),
        ("5.1,kind\n4.9,kind\n6.2,other\n", "Line 1 .* looks like data.*--no-header"),
        ("1,2,a\nx,n,kind\n3,4,a\n5,6,b\n", "Line 1 .* above the header on line 2"),
        ("x,kind,n\n1,a,5\n2,b\n3,a,7\n", "Line 3 .* has 2 cells"),
        ("x kind n\n1 a 5\n2 b\n3 a\n", "Line 3 .* has 2 cells"),
        ("x,kind\n" + "1.5,a\n" * 5000 + "oops,b\n1,a\n", "line 5002, column 'x': 'oops'"),
        ('x,kind\n1,"a\nb"\n\n' + "1.5,a\n" * 9 + "oops,b\n", "line 14, column 'x': 'oops'"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-20], "cannot be unpacked"),
        ('x,kind\n"z,v\nq,u\nw",v\n', "Line 2 .*quot"),
        (bytes(range(256)) * 9, "not text"),
        (b"PAR1 and then nothing", "damaged Parquet"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(read, content, message):
    with pytest.raises(gpunn.InputError, match=message):
        read(content)


def test_options_settle_what_is_ambiguous(read):
    content = "x;day;code;kind\n1.234;01/02/2024;5;a\n"
    european = read(content, decimal=",", day_first=True, categories=["code"])
    assert european.iloc[0].tolist() == [1234, pd.Timestamp("2024-02-01"), "5", "a"]
    american = read(content, decimal=".", day_first=False, ignored=["code"])
    assert american.iloc[0].tolist() == [1.234, pd.Timestamp("2024-01-02"), "a"]


def test_a_models_column_types_are_not_guessed_again(read):
    inputs = {"code": Column("category"), "day": Column("date", spelling=Spelling(day_first=True))}
    frame = read("day,junk,code\n01/02/2024,x,12\n", Wanted(inputs=inputs))
    assert frame.iloc[0].tolist() == ["12", pd.Timestamp("2024-02-01")]


def test_types_are_judged_from_all_over_a_long_file(read, monkeypatch):
    monkeypatch.setattr("gpunn.cli.files.rows._MOST_SAMPLE_ROWS", 9)
    monkeypatch.setattr("gpunn.cli.files.cells._MOST_CHUNK_CELLS", 999)
    frame = read("x,n,kind\n" + ",1,a\n" * 2000 + "late,70000.5,b\n" * 1000)
    assert frame.iloc[-1].tolist() == ["late", 70000.5, "b"] and frame["n"].iloc[0] == 1


def test_cells_that_only_look_like_something_else(read):
    frame = read('note,version,month,at,kind\n"hi\na, b, c, d, e",1.2.10,January 2020,01:30,a\n')
    assert frame.iloc[0].tolist()[1:4] == ["1.2.10", pd.Timestamp("2020-01-01"), 5400]
    assert len(read('x\n1\n""\n\n2\n', Wanted(inputs={"x": Column("number")}))) == 4


def test_parquet(read):
    frame = read(pd.DataFrame(EXPECTED).to_parquet())
    np.testing.assert_equal({name: frame[name].tolist() for name in frame}, EXPECTED)


def zipped(**files):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return packed.getvalue()


def workbook(frame, **options):
    book = io.BytesIO()
    frame.to_excel(book, index=False, **options)
    return book.getvalue()


@pytest.mark.parametrize(
    "pack",
    [
        lambda: gzip.compress(CLEAN.encode()),
        lambda: zipped(**{"data/t.csv": CLEAN, "__MACOSX/data/._t.csv": "junk"}),
        lambda: workbook(pd.DataFrame(EXPECTED)),
        lambda: workbook(pd.DataFrame(EXPECTED), startrow=3, startcol=2),
    ],
)
def test_packed_files_and_workbooks(read, pack):
    frame = read(pack())
    np.testing.assert_equal({name: frame[name].tolist() for name in frame}, EXPECTED)


def test_an_archive_past_the_limit_or_of_several_files_is_refused(read, monkeypatch):
    with pytest.raises(gpunn.InputError, match="holds 2 files"):
        read(zipped(a=CLEAN, b=CLEAN))
    monkeypatch.setattr("gpunn.cli.files.content.MAX_UNPACKED", 100)
    for content in gzip.compress(CLEAN.encode()), zipped(a=CLEAN), workbook(pd.DataFrame(EXPECTED)):
        with pytest.raises(gpunn.InputError, match="unpacks to more than the limit"):
            read(content)


@pytest.mark.parametrize(
    "content",
    [
        "    x   kind\n  1.5      a\n -2.0 \t    b\n",
        '"x" "kind"\n"1" 1.5 "a"\n"2" -2 "b"\n',
        '"x"\t"kind"\n"first"\t1.5\ta\n"second"\t-2\tb\n',
        "x kind\n3 1.5 a\n7 -2 b\n",
        "# x kind\n1.5 a\n-2 b\n",
        "x,kind,spare\n1.5,a,\n-2,b\n",
        "| x | kind |\n|---|:---:|\n| 1.5 | a |\n| -2 | b |\n",
        "x,kind\n1.5,a\nx,kind\n-2,b\n",
        '"x"\t"kind"\n1.5\ta\n"x"\t"kind"\n-2\tb\n',
        'x,kind,note\n1.5,a,"Dear Sir,\nthanks, again,\nyours"\n-2,b,' + "long " * 40_000 + "\n",
    ],
    ids=range(10),
)
def test_ordinary_layouts(read, content):
    assert read(content)[["x", "kind"]].to_numpy().tolist() == [[1.5, "a"], [-2, "b"]]


def test_a_row_that_starts_with_a_hash_is_data_if_it_is_as_wide_as_the_header(read):
    frame = read("# made today\ntag,kind\n#one,a\n# a remark\n#two,\n# 3,b\n")
    assert frame["tag"].tolist() == ["#one", "#two", "# 3"] and frame.index.tolist() == [3, 5, 6]


def test_headers_of_numbers(read):
    wanted, rows = Wanted({"2": None}), "5,6,7\n8,9,7\n"
    assert read("0,1,2\n" + rows, wanted)["2"].tolist() == [7, 7]
    assert read("4,3,2\n" + rows, wanted, has_header=True)["2"].tolist() == [7, 7]
    assert read("4,3,2\n" + rows, wanted, has_header=False)["2"].tolist() == [3, 6, 9]


def test_what_pandas_writes_is_read_back_in_chunks_with_or_without_blank_lines(read, monkeypatch):
    monkeypatch.setattr("gpunn.cli.files.cells._MOST_CHUNK_CELLS", 999)
    rng, rows = np.random.default_rng(0), 3000
    table = pd.DataFrame(
        {
            "x": np.where(rng.random(rows) < 0.1, np.nan, rng.normal(size=rows).round(5)),
            "n": np.arange(rows) ** 2,
            "rare": np.where(np.arange(rows) == 1234, 0.5, np.nan),
            "at": pd.date_range("2024-01-01", periods=rows, freq="61s"),
            "kind": rng.choice(['5" pipe', "a, b", "c"], rows),
        }
    )
    for text in table.to_csv(index=False), table.to_csv(index=False, sep=";", decimal=","):
        for content in text, text.replace("\n", "\n\n", 2):
            frame = read(content)
            np.testing.assert_equal(frame.to_dict("list"), table.to_dict("list"))


@pytest.mark.parametrize(
    ("usual", "telling", "value"),
    [
        ("34.859", "12.5", 34.859),
        ("34.859", "12,5", 34859),
        ("01/02/2024", "25/03/2024", pd.Timestamp("2024-02-01")),
        ("15:30", "1:02:10", 930),
    ],
)
def test_one_cell_anywhere_settles_its_whole_column(read, usual, telling, value):
    cells = [telling if row == 1234 else usual for row in range(5000)]
    assert read("x;kind\n" + "".join(f"{cell};a\n" for cell in cells))["x"].iloc[0] == value


def test_one_ambiguous_cell_anywhere_is_refused(read):
    with pytest.raises(gpunn.InputError, match=r"line 1236.*--decimal"):
        read("x\tkind\n" + "7\ta\n" * 1234 + "1,250\ta\n" + "7\ta\n" * 4000)


def with_one_telling_cell(separator, usual, telling, row, others):
    rows = [["a", "b", "kind"], *([usual, others, "p"] for _ in range(5000))]
    rows[1 + row][1] = f'"{telling}"'
    return "".join(separator.join(cells) + "\n" for cells in rows)


@pytest.mark.parametrize("row", [0, 1234])  # in the sample, and outside it
@pytest.mark.parametrize(
    ("separator", "usual", "telling"), [(";", "8.683", "1,5"), ("\t", "8,683", "1.5")]
)
def test_one_cell_with_the_usual_mark_settles_other_columns(read, separator, usual, telling, row):
    frame = read(with_one_telling_cell(separator, usual, telling, row, "7"))
    assert frame["a"].iloc[0] == 8683


@pytest.mark.parametrize("others", ["7", ""])
@pytest.mark.parametrize("row", [0, 1234])
@pytest.mark.parametrize(
    ("separator", "usual", "telling"),
    [(",", "8.683", "1,5"), ("\t", "8.683", "1,5"), (";", "8,683", "1.5")],
)
def test_a_stray_cell_never_makes_another_column_a_thousand_times_larger(
    read, separator, usual, telling, row, others
):
    with pytest.raises(gpunn.InputError, match=r"column 'a'.*--decimal"):
        read(with_one_telling_cell(separator, usual, telling, row, others))


def test_kept_columns_are_copied_as_written_and_change_no_input(tmp_path):
    (tmp_path / "file").write_text(with_one_telling_cell(",", "8.683", "1,5", 1234, "  7"))
    wanted = Wanted(inputs={"a": Column("number")}, kept=["b"])
    table = read_file(tmp_path / "file", wanted, Format())
    assert set(table.kept["b"]) == {"  7", "1,5"} and set(table.X["a"]) == {8.683}


def test_columns_that_are_left_out_still_show_the_decimal_mark(read):
    assert read("a\tb\tkind\n8.683\t1,5\tp\n", ignored=["b"])["a"].tolist() == [8683]


def test_a_workbooks_text_is_spelled_as_in_training_but_its_numbers_are_numbers(read):
    inputs = dict.fromkeys("ab", Column("number", spelling=Spelling(decimal=",")))
    book = workbook(pd.DataFrame({"a": ["8.500"], "b": [8.125]}))
    assert read(book, Wanted(inputs=inputs)).iloc[0].tolist() == [8500, 8.125]
    with pytest.raises(gpunn.InputError, match=r"Cell B2 .* never worked out"):
        read(workbook(pd.DataFrame({"a": [1], "b": ["=A2*2"]})), Wanted(inputs=inputs))


@pytest.mark.parametrize("mark", ["-99,9", "1e30", "unknown"])
def test_any_mark_can_mean_missing(read, mark):
    frame = read(f"x;kind\n1,5;a\n{mark};{mark}\n", missing=[mark])
    assert frame.isna().to_numpy().tolist() == [[False, False], [True, True]]


def test_real_headers_that_resemble_their_columns(read):
    assert len(read("text,kind\nhello,kind\nwin now,other\n")) == 2
    assert len(read("name,2018,2020\na,5,6\nb,7,8\n", Wanted({"2020": None}))) == 2
    by_position = Wanted(inputs=dict.fromkeys("012", Column("number")))
    assert len(read("a,b,c\n0,1,2\n3,4,5\n6,7,8\n", by_position)) == 3
