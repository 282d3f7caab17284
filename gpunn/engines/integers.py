"""Rounding whole numbers, as sizes of tiles, vectors and blocks often need."""


def ceil_div(number: int, divisor: int) -> int:
    return (number + divisor - 1) // divisor


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def round_down(number: int, multiple: int) -> int:
    return number - number % multiple


def next_power_of_two(number: int) -> int:
    """Return the least power of two that is no less than this positive number."""
    return 1 << (number - 1).bit_length()
