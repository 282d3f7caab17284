"""A learner's steps against PyTorch's and the three steps', on every engine and device."""

import pickle

import numpy as np
import pytest
import scipy.sparse

import gpunn
from gpunn import nn
from gpunn.engines.cuda import program
from tests.helpers import needed
from tests.nn.parts import EVERY_LAYER, in_torch, rows_with_ids

RELU = nn.Activation("relu")
SMALL = nn.Sequential(nn.Dense(9), nn.Activation("tanh"), nn.Dense(3))
IDS = nn.Sequential(nn.Embedding([300, 7], 3), nn.Dense(5), nn.Activation("tanh"), nn.Dense(1))
ON_CUDA = [
    pytest.param(f"{how} {style}", marks=mark)
    for how, mark in [("gpu", pytest.mark.gpu), ("emulated", pytest.mark.cuda_host)]
    for style in ("eager", "one block", "many blocks")
]


@pytest.fixture(params=["compiled", "eager", "torch", *ON_CUDA])
def make(request, monkeypatch):
    """`nn.Learner`, in one of the places that it can run."""
    place = request.param
    if "emulated" in place:
        request.getfixturevalue("machine")
    if "many blocks" in place:
        monkeypatch.setattr(program, "SHARED_BYTES", 0)
    program.generate.cache_clear()
    device = (
        "cuda:0" if " " in place else needed("torch") and "torch:cpu" if place == "torch" else "cpu"
    )
    engine = "eager" if "eager" in place or place == "torch" else "compiled"

    def make(*arguments, **options):
        learner = nn.Learner(*arguments, device=device, engine=engine, **options)
        assert (learner.device, learner.engine) == (device, engine)
        return learner

    make.place = {"device": device, "engine": engine}
    return make


def batches(sizes, inputs=4, outputs=3):
    rng = np.random.default_rng(0)
    return [(rng.normal(size=(n, inputs)), 3 * rng.normal(size=(n, outputs))) for n in sizes]


def id_batches(sizes):
    rng = np.random.default_rng(0)
    each = [np.c_[rng.integers(20, size=n) ** 2 % 300, rng.integers(7, size=n)] for n in sizes]
    return [(np.float64(x), np.sin(x.sum(axis=1, keepdims=True))) for x in each]


def assert_close(found, expected, tolerance=1e-10):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], 0, tolerance, err_msg=name)


def as_leaves(parameters):
    return {n: needed("torch").tensor(a, requires_grad=True) for n, a in parameters.items()}


@pytest.mark.parametrize("clip_norm", [0.5, 1e9])
def test_steps_are_pytorchs_adam_with_clipping(make, clip_norm):
    torch, data = needed("torch"), batches([12, 12, 1, 15, 12])
    settings = {"clip_norm": clip_norm, "weight_decay": 0.1, "optimizer": gpunn.Adam(epsilon=0.01)}
    learner = make(SMALL, data[0][0], learning_rate=0.05, **settings)
    theirs = as_leaves(nn.init(SMALL, data[0][0]))
    adam = torch.optim.AdamW(theirs.values(), lr=0.05, weight_decay=0.1, eps=0.01)
    for x, y in data:
        errors = in_torch(SMALL, theirs, torch.tensor(x)) - torch.tensor(y)
        (loss := (errors**2).sum(dim=1).mean() / 2).backward()
        assert torch.nn.utils.clip_grad_norm_(theirs.values(), clip_norm) > 0.5
        adam.step(), adam.zero_grad()
        assert float(learner.step(x, y)) == pytest.approx(loss.item(), rel=1e-10)
        learner.learning_rate = adam.param_groups[0]["lr"] = 0.9 * learner.learning_rate
    assert_close(learner.parameters, {name: leaf.detach() for name, leaf in theirs.items()})


def test_an_embedding_moves_as_under_pytorchs_sparse_adam(make):
    torch, data = needed("torch"), id_batches([10, 10, 3, 10])
    optimizer = gpunn.Adam(epsilon=1e-3, epsilon_after_correction=False)
    learner = make(IDS, data[0][0], optimizer=optimizer, learning_rate=0.05, clip_norm=0.1)
    start = learner.parameters
    theirs = as_leaves(start)
    adam = torch.optim.SparseAdam(list(theirs.values()), lr=0.05, eps=1e-3)
    for x, y in data:
        ((in_torch(IDS, theirs, torch.tensor(x)) - torch.tensor(y)) ** 2).mean().div(2).backward()
        torch.nn.utils.clip_grad_norm_(theirs.values(), 0.1)
        for leaf in theirs.values():
            leaf.grad = leaf.grad.to_sparse(1)
        adam.step(), adam.zero_grad()
        learner.step(x, y)
    assert_close(learner.parameters, {name: leaf.detach() for name, leaf in theirs.items()})
    moved = np.flatnonzero((learner.parameters["0.weight0"] != start["0.weight0"]).any(axis=1))
    assert moved.tolist() == np.unique([i for x, _ in data for i in x[:, 0]]).tolist()


def test_it_takes_the_three_steps_with_weights_and_a_loss_whose_y_is_wider(make):
    def of_the_action_taken(output, y, xp):
        chosen = xp.take_along_axis(output, xp.astype(y[:, :1], xp.int64), axis=1)
        return (chosen - y[:, 1:]) ** 2 / 2

    ((x, targets),), actions, weight = batches([11]), np.arange(11) % 3, np.arange(11.0)
    learner = make(SMALL, x, loss=of_the_action_taken, optimizer="sgd", learning_rate=0.1, seed=4)
    parameters = nn.init(SMALL, x, seed=4)
    output, saved = nn.feedforward(SMALL, parameters, x)
    np.testing.assert_allclose(learner.predict(x), output, atol=1e-12)
    errors = np.eye(3)[actions] * (output - targets[:, :1])
    gradients, d_x = nn.backprop(SMALL, parameters, saved, errors * weight[:, None], inputs=True)
    np.testing.assert_allclose(
        learner.input_gradients(x, errors * weight[:, None]), d_x, atol=1e-12
    )
    loss = learner.step(x, np.c_[actions, targets[:, 0]], weight)
    assert float(loss) == pytest.approx(np.average((errors**2).sum(axis=1) / 2, weights=weight))
    expected = {name: parameters[name] - 0.1 * gradients[name] / weight.sum() for name in gradients}
    assert_close(learner.parameters, expected)


def test_every_layer_and_dropout_match_the_eager_engine(make):
    network, (x, _) = nn.Sequential(*EVERY_LAYER, nn.Dense(3)), rows_with_ids(24)
    options = {"loss": "cross_entropy", "optimizer": gpunn.Adam(epsilon=1e-3), "clip_norm": 0.3}
    found, expected = make(network, x, **options), nn.Learner(network, x, engine="eager", **options)
    labels = np.arange(24) % 3
    losses = [[float(own.step(x, labels)) for _ in range(3)] for own in (found, expected)]
    np.testing.assert_allclose(*losses, rtol=1e-10)
    assert_close(found.parameters, expected.parameters)


def test_a_copy_a_file_and_a_pickle_go_on_alike(make, tmp_path):
    network, data = nn.Sequential(nn.Dropout(0.2), *SMALL), batches([8] * 4)
    learner = make(network, data[0][0], clip_norm=1, weight_decay=0.1, learning_rate=0.02)
    for x, y in data[:2]:
        learner.step(x, y)
    learner.save(tmp_path / "learner")
    loaded = nn.Learner.load(tmp_path / "learner", **make.place)
    others = [learner.copy(), loaded, pickle.loads(pickle.dumps(learner))]
    for own in learner, *others:
        for x, y in data[2:]:
            own.step(x, y)
    for other, tolerance in zip(others, (0, 0, 1e-12)):
        assert_close(other.parameters, learner.parameters, tolerance)
    assert [other.device for other in others] == [learner.device, learner.device, "cpu"]


def test_follow_and_assigning_parameters(make):
    ((x, y),) = batches([8])
    target, leader, on_cpu = make(SMALL, x), make(SMALL, x, seed=1), nn.Learner(SMALL, x, seed=2)
    leader.step(x, y)
    for other in leader, on_cpu:
        ours, theirs = target.parameters, other.parameters
        target.follow(other, 0.25)
        assert_close(target.parameters, {n: 0.75 * ours[n] + 0.25 * theirs[n] for n in ours}, 1e-15)
        assert_close(other.parameters, theirs, 0)
    target.follow(leader, 1)
    assert_close(target.parameters, leader.parameters, 0)
    target.parameters = on_cpu.parameters
    np.testing.assert_allclose(target.predict(x), on_cpu.predict(x), atol=1e-12)


def test_sparse_rows_are_learned_as_dense_ones(make):
    x, y = scipy.sparse.random_array((20, 30), density=0.1, rng=0), np.ones((20, 3))
    found, expected = make(SMALL, x), nn.Learner(SMALL, x.toarray(), engine="eager")
    for _ in range(2):
        found.step(x, y), expected.step(x.toarray(), y)
    np.testing.assert_allclose(found.predict(x), expected.predict(x.toarray()), atol=1e-9)


def spoiled(array, value):
    array = np.array(array, float)
    array[(2, 0)[: array.ndim]] = value
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: (spoiled(x, np.nan), y), "x is nan at row 2, column 0"),
        (lambda x, y: (spoiled(x, 300), y), "row 2, column 0: 300 is no id"),
        (lambda x, y: (spoiled(x, 0.5), y), "0.5 is no id"),
        (lambda x, y: (x, spoiled(y, np.inf)), "y is inf at row 2"),
        (lambda x, y: (x, y, spoiled(np.ones(6), -1)), "weight must be 0 or more"),
        (lambda x, y: (x, y, np.zeros(6)), "above 0 in some"),
        (lambda x, y: (x, np.c_[y, y]), "y has 2 columns, but the network has 1"),
        (lambda x, y: (x, y[:5]), "each of the 6 rows"),
        (lambda x, y: (x[0], y[0]), r"For one row, pass x\[None\]"),
        (lambda x, y: (x[:0], y[:0]), "no rows"),
        (lambda x, y: (x.astype(str), y), "real numbers"),
        (lambda x, y: (x, y * 1e200), "not finite"),
    ],
)
def test_a_bad_batch_is_refused_and_changes_nothing(make, change, message):
    ((x, y),) = id_batches([6])
    learner = make(IDS, x)
    learner.step(x, y)
    untouched = learner.copy()
    kind = gpunn.DivergenceError if message == "not finite" else gpunn.InputError
    with pytest.raises(kind, match=message):
        float(learner.step(*change(x, y)))
    learner.step(x, y), untouched.step(x, y)
    assert_close(learner.parameters, untouched.parameters, 0)


@pytest.mark.parametrize("rows", [1, 6])
def test_predict_refuses_a_bad_row(make, rows):
    ((x, _),) = id_batches([6])
    for value, message in (-1, "-1 is no id"), (np.inf, "x is inf at row"):
        with pytest.raises(gpunn.InputError, match=message):
            make(IDS, x).predict(spoiled(x, value)[2 : 2 + rows])


def test_loading_with_another_loss_names_both(tmp_path):
    def first(output, y, xp):
        return (output - y) ** 2

    def second(output, y, xp):
        return (output - y) ** 4

    nn.Learner(nn.Dense(1), np.ones((2, 3)), loss=first, engine="eager").save(tmp_path / "learner")
    with pytest.raises(gpunn.ModelFileError, match=r"first, but you passed \S*second"):
        nn.Learner.load(tmp_path / "learner", loss=second)
