"""Dropout masks from a hash, so that every device and engine drops the same units.

It works on 32-bit words, of which only the low 32 bits count. JAX takes no constant from 2^31 up,
so such a multiplier is written as the negative of its complement.
"""

from array_api_compat import device

from gpunn.interface import Array, Namespace

_GOLDEN = 2**32 - 0x9E3779B9  # 2^32 over the golden ratio, whose multiples lie far apart
_MULTIPLIERS = 2**32 - 0x85EBCA6B, 2**32 - 0xC2B2AE35


def as_words(bits: Array, xp: Namespace) -> Array:
    """As uint32, or as int64 where a library cannot compute with that, as PyTorch cannot."""
    has_unsigned = "uint32" in xp.__array_namespace_info__().dtypes()
    return xp.astype(bits, xp.uint32 if has_unsigned else xp.int64, copy=False)


def scramble(bits: Array) -> Array:
    """Mix words one to one (MurmurHash3's finaliser)."""
    bits = 0 - (bits ^ _top(bits, 16)) * _MULTIPLIERS[0]
    bits = 0 - (bits ^ _top(bits, 19)) * _MULTIPLIERS[1]
    return bits ^ _top(bits, 16)


def step_keys(member_seeds: Array, steps: Array) -> Array:
    """A key for each member and step, from words that broadcast together."""
    return scramble(member_seeds - steps * _GOLDEN)


def step_key(seed: int, step: int) -> int:
    """The same for one step, with Python's numbers. `dropout_mask` scrambles it."""
    return (seed - step * _GOLDEN) % 2**32


class Noise:
    """The randomness of one feedforward. Each mask that is asked for is another one."""

    def __init__(self, key: Array, position: Array, run_rate: Array = None) -> None:
        """`position` numbers the rows. `run_rate` is the rate of `train`'s own dropout."""
        self._key, self._position, self.run_rate = key, position, run_rate
        self._masks = 0

    def mask(self, rate: Array, a: Array, xp: Namespace) -> Array:
        key = as_words(self._key, xp) + self._masks
        self._masks += 1
        return dropout_mask(rate, key, self._position, a, xp)


def dropout_mask(rate: Array, key: Array, position: Array, a: Array, xp: Namespace) -> Array:
    """0 for each dropped unit of `a`, and 1 / (1 - rate) for each kept one."""
    key, position = as_words(key, xp), as_words(position, xp)
    units = xp.arange(a.shape[1], dtype=key.dtype, device=device(a))
    bits = scramble(scramble(scramble(key) + position) - units * _GOLDEN)
    is_kept = xp.astype(_top(bits, 24), a.dtype) >= rate * 2**24  # float32 holds 24 bits exactly
    return xp.astype(is_kept, a.dtype) * (1 / (1 - rate))


def _top(bits: Array, count: int) -> Array:
    return (bits >> (32 - count)) & (2**count - 1)
