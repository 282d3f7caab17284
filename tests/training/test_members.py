import numpy as np
import pytest

import gpunn
from gpunn.tables.split import split_rows
from tests.helpers import assert_same_training, blobs, blurred, curve, flat

SMALL = {"hidden": 8, "epochs": 12, "dtype": "float64", "device": "cpu"}


@pytest.mark.parametrize("engine", ["eager", "compiled"])
def test_members_are_independent_and_predict_their_average(engine):
    X, y = blobs()
    options = SMALL | {"recipe": "plain", "dropout": 0.1, "engine": engine}
    model = gpunn.train(X, y, members=3, **options)
    assert_same_training(model.members[0], gpunn.train(X, y, **options))
    assert not np.allclose(flat(model.members[1]), flat(model.members[2]))
    each = [member.predict_proba(X) for member in model.members]
    np.testing.assert_allclose(model.predict_proba(X), np.mean(each, axis=0))
    np.testing.assert_array_equal(model.predict_members(X, probabilities=True), each)
    np.testing.assert_array_equal(model.predict_members(X), np.argmax(each, axis=2))
    with pytest.raises(AttributeError, match=r"members\[0\].*members=1"):
        _ = model.weights


def test_members_hold_out_different_rows_in_proportion():
    labels = np.repeat([0, 1, 2], [700, 299, 1])
    held = list(
        map(np.flatnonzero, split_rows(1000, labels, 0.19, 5, np.random.default_rng(0)).is_held_out)
    )
    assert len(set(np.concatenate(held))) == 5 * 190
    for rows in held:
        assert np.bincount(labels[rows], minlength=3) == pytest.approx([133, 57, 0], abs=1)
        assert 999 not in rows


def test_each_member_keeps_its_own_best_epoch_and_patience():
    X, y = curve(60)
    y += np.random.default_rng(1).normal(size=60)
    options = {"epochs": 300, "learning_rate": 0.02, "validation": 0.25, "patience": 5}
    model = gpunn.train(X, y, recipe="plain", members=4, **SMALL | options)
    members = model.members
    assert len(model.history["loss"]) == model.best_epoch + 5
    assert model.history["loss"][-1] == pytest.approx(
        np.mean([m.history["loss"][-1] for m in members])
    )
    assert len({member.best_epoch for member in members}) > 1
    for member in members:
        losses = member.history["validation_loss"]
        assert member.best_epoch == np.argmin(losses) + 1 == len(losses) - 5


def test_the_shared_encoding_never_sees_a_validation_pair():
    X, y = curve()
    model = gpunn.train(X, y, recipe="tabular", members=2, validation=(X + 100, y + 100), **SMALL)
    np.testing.assert_allclose(model.fitted.encoding.scaling.centre, np.median(blurred(X), axis=0))
    np.testing.assert_allclose(model.fitted.targets.centre, y.mean())
