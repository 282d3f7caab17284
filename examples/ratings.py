"""Predict ratings from two columns of ids: who rated, and what. The ratings are made up."""

import numpy as np

from gpunn import nn

USERS, ITEMS, NOISE = 10_000, 2000, 0.3
WIDTH, BATCH, EPOCHS = 8, 512, 4


def made_up_ratings(count=2_000_000):
    """Each user has four tastes, and each item suits each taste more or less."""
    rng = np.random.default_rng(0)
    tastes, traits = rng.normal(size=(USERS, 4)), rng.normal(size=(ITEMS, 4))
    users, items = rng.integers(USERS, size=count), rng.integers(ITEMS, size=count)
    liking = (tastes[users] * traits[items]).sum(axis=1) / 2
    return np.stack([users, items], axis=1), np.float32(rng.normal(liking, NOISE))


class Match:
    """The product of the user's vector and the item's, place by place."""

    def init(self, inputs, rng):
        return {}, inputs // 2

    def apply(self, parameters, x, xp):
        return x[:, :WIDTH] * x[:, WIDTH:]


def learn(make_learner=nn.Learner, seed=0):
    """The learner, and its error on rows that were held out, after each tenth of an epoch."""
    ids, ratings = made_up_ratings()
    held_out, rng = 20_000, np.random.default_rng(seed)
    network = nn.Sequential(nn.Embedding([USERS, ITEMS], WIDTH), Match(), nn.Dense(1))
    learner = make_learner(network, ids[:BATCH], seed=seed)

    errors = []
    for epoch in range(EPOCHS):
        learner.learning_rate = 0.01 / 2**epoch
        for part in np.array_split(rng.permutation(np.arange(held_out, len(ids))), 10):
            for start in range(0, len(part), BATCH):
                rows = part[start : start + BATCH]
                learner.step(ids[rows], ratings[rows])
            misses = learner.predict(ids[:held_out])[:, 0] - ratings[:held_out]
            errors.append(np.sqrt(np.mean(misses**2)))
    return learner, errors


if __name__ == "__main__":
    print(f"Error on new ratings, where noise alone gives {NOISE}: {learn()[1][-1]:.3f}")
