"""Talking to the terminal. Users' text is shown as text: never as markup or escape codes."""

import re

from rich.console import Console
from rich.text import Text

from gpunn.escaping import printable

_KEYWORD = re.compile(r'\b(task|recipe|dtype|fallback|validation)=(?:"(\w+)"|True|(0))')
_OPTION = re.compile(r"(?<!['\w])(learning_rate|batch_size|weight_decay|class_weight)(?!['\w])")


def literal(value: object, style: str = "") -> Text:
    return Text(printable(value), style)


def say(message: str, style: str = "") -> None:
    """Messages go to standard error, which leaves standard output to results."""
    Console(stderr=True, soft_wrap=True).print(literal(message, style))


def as_flags(message: str) -> str:
    """Respell the library's advice, such as task="regression", for the command line."""
    message = _KEYWORD.sub(_keyword_as_flag, message)
    return _OPTION.sub(lambda match: "--" + match[1].replace("_", "-"), message)


def _keyword_as_flag(match: re.Match[str]) -> str:
    keyword, word, zero = match.groups()
    value = word or zero
    return f"--{keyword} {value}" if value else f"--{keyword}"
