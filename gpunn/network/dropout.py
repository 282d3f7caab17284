"""Dropout masks from a hash, so that every device and engine drops the same units."""

from gpunn.interface import Array, Namespace

_GOLDEN = 0x9E3779B9  # 2^32 over the golden ratio: its multiples lie far apart


def scramble(bits: Array) -> Array:
    """Mix uint32 bits one to one (MurmurHash3's finaliser)."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


def step_keys(member_seeds: Array, steps: Array) -> Array:
    """A key for each member and step, from uint32 arrays that broadcast together."""
    return scramble(member_seeds + steps * _GOLDEN)


def dropout_mask(rate: Array, key: Array, position: Array, a: Array, xp: Namespace) -> Array:
    """0 for each dropped unit of `a`, and 1 / (1 - rate) for each kept one."""
    units = xp.arange(a.shape[1], dtype=xp.uint32, device=a.device)
    bits = scramble(scramble(scramble(key) + position) + units * _GOLDEN)
    is_kept = xp.astype(bits >> 8, a.dtype) >= rate * 2**24  # float32 holds 24 bits exactly
    return xp.astype(is_kept, a.dtype) * (1 / (1 - rate))
