"""The random streams that one seed gives."""

import numpy as np


def generator(seed: int, purpose: str, member: int, rank: int = 0) -> np.random.Generator:
    stream = ("start", "order", "dropout").index(purpose)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, member, rank)))
