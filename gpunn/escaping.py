"""Users' text stays text, in a terminal and in a spreadsheet."""

import re

_FORMULA = re.compile(r"\s*[=@]|\s*[-+](?![\d.]*(e[-+]?\d+)?$)|[\t\r]")


def printable(value: object) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def as_cell(text: str) -> str:
    return "'" + text if _FORMULA.match(text) else text
