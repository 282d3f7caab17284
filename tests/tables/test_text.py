"""Numbers, times and dates, as people write them, have the values that people mean."""

import time
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest

import gpunn
from gpunn.tables.columns import Column


def read(cells, trained_on=None):
    column = Column.fit(pd.Series(trained_on or cells), str)
    return column.numbers(pd.Series(cells), str).tolist()


def at(*fields):
    return datetime(*fields, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    "expected",
    [
        {"(5%)": -0.05, "(2.5)%": -0.025, "$(3)": -3, "($4)": -4, "7%": 0.07},
        {"39.1 mm": 39.1, "40mm": 40, "-2 MM": -2},
        {"1,5 kg": 1.5, "2 kg": 2, "1.200,5 kg": 1200.5},
        {"95.2K": 95_200, "1.5M": 1.5e6, "950": 950, "$2bn": 2e9},
        {"1.2K views": 1200, "1 view": 1, "3M views": 3e6},
        {"~45.1 (kg)": 45.1, "3 [kg]": 3, "7 kg": 7},
        {"95.2K+": 95_200, "1M+": 1e6, "12K": 12_000},
        {"5m": 5, "7.5m": 7.5, "9 m": 9},
        {"USD 12.50": 12.5, "USD 1,200.00": 1200, "USD 3": 3},
        {"99/07/20": at(1999, 7, 20), "23/07/20": at(2023, 7, 20)},
        {"1,5": 1.5, "8.500": 8500},
        {"25:30": 1530, "58:00": 3480, "1:02:10": 3730},
        {"15:30": 930, "1:02:10": 3730},
        {"13:45": 49500, "09:10:30": 33030, "18:00:01": 64801},
        {"1:30.5": 90.5},
        {"3:42 PM": 56520, "12:05 a.m.": 300, "12:05:01 pm": 43501},
        {"18.00.00": 64800, "09.10.11": 33011},
        {"2 days 03:00:00": 183600, "1 day, 0:00:01": 86401, "-1 days +23:00:00": -3600},
        {"123:00:00": 442800, "3 days": 259200},
        {"2000-01": at(2000, 1, 1), "2019-12": at(2019, 12, 1)},
        {"18.01.02": at(2002, 1, 18)},
        {"6/17/40": at(1940, 6, 17), "6/17/70": at(1970, 6, 17), "6/17/01": at(2001, 6, 17)},
        {"17-Jun-24": at(2024, 6, 17), "1-Jan-99": at(1999, 1, 1)},
        {"April 27,2012": at(2012, 4, 27), "Wed, 3rd Sept. 1975": at(1975, 9, 3)},
        {"17. 06.2021": at(2021, 6, 17), "1. 2. 2003": at(2003, 2, 1)},
        {"1/31/2024 3:42 PM": at(2024, 1, 31, 15, 42)},
        {
            f"2023-01-05 12:00{zone}": at(2023, 1, 5, 3)
            for zone in (" +0900", "+09:00", " UTC+09:00", " GMT+9", " JST", " GMT+0900 (JST)")
        },
    ],
)
def test_spellings(expected):
    np.testing.assert_allclose(read(list(expected)), list(expected.values()), rtol=1e-13)


@pytest.mark.parametrize(
    ("trained_on", "cell", "value"),
    [
        (["1,25", "8.500"], "8.500", 8500),
        (["1,25", "8.500"], "8.5", 8.5),
        (["45:00", "1:10:00"], "20:00", 1200),
        (["0:45:00", "1:10:00"], "20:00", 1200),
        (["45:00", "21:10"], "20:00", 1200),
        (["13:45", "9:10"], "20:00", 72000),
        (["13/02/2024"], "01/02/2024", at(2024, 2, 1)),
        (["13/02/2024"], "01/13/2024", at(2024, 1, 13)),
        (["1925-01-01", "1960-01-01"], "13 Jan 30", at(1930, 1, 13)),
    ],
)
def test_training_settles_what_a_later_cell_leaves_open(trained_on, cell, value):
    assert read([cell], trained_on) == [value]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([f"6/17/{year:02}" for year in range(100)], "two-digit year"),
        (["2023-01-05 12:00 IST"], "unknown time zone"),
        (["5 kg", "7 kg", "500 g"], "unit 'g'"),
        ([f"{13 + n // 12}/{1 + n % 12:02}/01" for n in range(130)], "more than one order"),
        (["23/07/20", "23/07/21"], "more than one order"),
        (["1:30", "2:10:00"], "hours or with minutes"),
    ],
)
def test_what_is_ambiguous_is_refused(cells, message):
    with pytest.raises(gpunn.InputError, match=message):
        read(cells)


def test_a_slip_in_one_date_does_not_turn_the_others_round():
    with pytest.raises(gpunn.InputError, match="32/03/15"):
        read(["05/03/15", "32/03/15"], ["13/03/15", "14/03/15"])


@pytest.mark.parametrize(
    "cells",
    [
        [f"{line}{branch}" for line in range(1, 40) for branch in ("", "A")],
        [f"{size}{length}" for size in range(26, 50) for length in "SL"],
        ["< 1 year", "1 year", *(f"{years} years" for years in range(2, 10)), "10+ years"],
    ],
)
def test_levels_that_start_with_a_number_stay_levels(cells):
    assert Column.fit(pd.Series(cells * 3), str).kind == "category"


def test_a_unit_must_be_that_of_training():
    lengths = ["39.1 mm", "40 mm", "2 mm"]
    assert read(["7"], lengths) == read(["7 mm"], lengths) == [7]
    for cell, trained_on in ("3 cm", lengths), ("3 m", lengths), ("3 mm", [1.5, 2.5]):
        with pytest.raises(gpunn.InputError, match="has the unit"):
            read([cell], trained_on)


def test_codes_and_a_few_sizes_stay_categories():
    seats = [f"{row}{letter}" for row in range(1, 20) for letter in "ABCK"]
    for cells in (
        seats,
        ["36 months", "60 months"],
        [f"{n} {['Elm', 'Oak'][n % 2]}" for n in range(30)],
    ):
        assert Column.fit(pd.Series(cells * 3), str).kind == "category"


def test_seasons_and_versions_are_no_dates():
    for cells in ["2010-11", "2011-12", "2012-13"], ["1.2.10", "1.20.30"]:
        assert Column.fit(pd.Series(cells * 3), str).kind == "category"


@pytest.mark.parametrize("zone", ["EST5EDT", "JST-9"])
def test_the_machines_zone_is_nothing(monkeypatch, zone):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", zone)
        time.tzset()
        found = read(["5 Jan 2023 12:00 EST"]) + read(["5 Jan 2023 12:00"])
    time.tzset()
    assert found == [at(2023, 1, 5, 17), at(2023, 1, 5, 12)]
