"""Balance CartPole with a deep Q-network. This needs Gymnasium."""

import gymnasium
import numpy as np

from gpunn import nn

STEPS, BATCH, DISCOUNT = 50_000, 64, 0.99


def huber_of_action(values, y, xp):
    """Each row of y is an action, and the value that it should have had."""
    error = xp.take_along_axis(values, xp.astype(y[:, :1], xp.int64), axis=1) - y[:, 1:]
    return xp.sqrt(1 + error**2) - 1


def steps_balanced(learner, seed):
    game = gymnasium.make("CartPole-v1")
    (state, _), steps, is_over = game.reset(seed=seed), 0, False
    while not is_over:
        state, _, has_fallen, is_out_of_time, _ = game.step(learner.predict(state[None]).argmax())
        steps, is_over = steps + 1, has_fallen or is_out_of_time
    return steps


def learn(make_learner=nn.Learner, seed=0):
    """The best learner that was seen, and a score for every thousand steps."""
    game, rng = gymnasium.make("CartPole-v1"), np.random.default_rng(seed)
    states, next_states = np.zeros((2, STEPS, 4), np.float32)
    actions, goes_on = np.zeros((2, STEPS), np.float32)

    relu = nn.Activation("relu")
    network = nn.Sequential(nn.Dense(64), relu, nn.Dense(64), relu, nn.Dense(2))
    learner = make_learner(network, states[:BATCH], loss=huber_of_action, clip_norm=10, seed=seed)
    target, best, scores = learner.copy(), learner.copy(), [0]

    state, _ = game.reset(seed=seed)
    for step in range(STEPS):
        explores = rng.random() < max(0.05, 1 - step / 5000)
        action = rng.integers(2) if explores else learner.predict(state[None]).argmax()
        states[step], actions[step] = state, action
        state, _, has_fallen, is_out_of_time, _ = game.step(action)
        next_states[step], goes_on[step] = state, not has_fallen
        if has_fallen or is_out_of_time:
            state, _ = game.reset()

        rows = rng.integers(step + 1, size=BATCH)
        later = target.predict(next_states[rows]).max(axis=1)
        wanted = 1 + DISCOUNT * goes_on[rows] * later
        learner.step(states[rows], np.stack([actions[rows], wanted], axis=1))
        target.follow(learner, 0.01)

        if step % 1000 == 999:
            scores.append(np.mean([steps_balanced(learner, seed) for seed in range(5)]))
            if scores[-1] == max(scores):
                best.follow(learner, 1)
    return best, scores


if __name__ == "__main__":
    best, _ = learn()
    steps = np.mean([steps_balanced(best, seed) for seed in range(100, 120)])
    print(f"Mean steps balanced in 20 new games, of at most 500: {steps:.0f}")
