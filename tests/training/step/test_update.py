import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import meshtrain as mt
from meshtrain.training.step import optimizers
from meshtrain.training.step.optimizers import Optimizer, Schedule
from meshtrain.training.step.train_step import TrainStep
from meshtrain.training.step.update import Update
from tests.helpers import assert_same_run, make_run, saved_arrays

X = np.arange(12.0, dtype=np.float32).reshape(6, 2)
WEIGHTS = np.float32([[1, 0], [2, 1], [0, 0], [1, 0], [0, 3], [0, 0]])


def sgd(rate, variables=None):
    return Optimizer(optimizers.sgd(), Schedule(rate), variables)


def trained(update, batches, devices=1, microbatches=1, dtype="float32"):
    """Each step's state and metrics for the loss `(a + b) * x`, plus the penalty `c`."""
    with mt.Graph(mt.VariableDType("float32", activation=dtype)) as graph:
        shape = {"batch": 6 // microbatches, "length": 2}
        a, b, c = (mt.get_variable(n, [], initializer=jax.nn.initializers.zeros) for n in "abc")
        x = mt.cast(mt.placeholder("x", shape), dtype)
        mt.add_loss("product", (a + b) * x, mt.placeholder("weights", shape))
        mt.add_loss("penalty", c)
    lowering = mt.Lowering(graph, mt.Mesh({"x": devices}), "batch:x")
    step = TrainStep(lowering, update, microbatches)
    state, function, results = step.initial_state(lowering.initialize()), step.executable(), []
    for x in batches:
        state, metrics = function(state, {"x": x, "weights": WEIGHTS})
        results.append(jax.tree.map(np.array, (state, metrics)))
    return results


@pytest.mark.parametrize(("devices", "microbatches"), [(1, 1), (2, 1), (3, 1), (3, 2)])
@pytest.mark.parametrize(
    ("reduction", "denominator"),
    [("sum", 1), ("batch_mean", 6), ("nonzero_mean", 5), ("weighted_mean", 8), (20.0, 20)],
)
def test_each_reduction_by_hand(reduction, denominator, devices, microbatches):
    update = Update(sgd(0.1), loss_reduction=reduction)
    ((state, _),) = trained(update, [X], devices, microbatches)
    assert_allclose(state.variables["a"], -0.1 * (4 + 3 + 6 + 27) / denominator, rtol=1e-6)
    assert_allclose(state.variables["c"], -0.1, rtol=1e-6)


def test_optimizers_own_variables_by_name():
    momentum = Optimizer(optimizers.momentum(0.5), Schedule(1.0), ["c"])
    state, _ = trained(Update(sgd(0.1), [momentum], loss_reduction="sum"), [X, X])[-1]
    assert state.variables == pytest.approx({"a": -8, "b": -8, "c": -2.5})
    assert list(state.slots) == ["c/trace"]


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (Update(sgd(1, ["a|b"]), [sgd(1, ["b|c"])]), "both match b"),
        (Update(sgd(1, ["a"])), "no optimizer has b, c"),
        (Update(sgd(1), [sgd(1)]), "must choose its own"),
    ],
)
def test_unclear_ownership_is_refused(update, message):
    with pytest.raises(mt.UserError, match=message):
        trained(update, [])


def test_a_step_that_is_not_finite_changes_nothing():
    update = Update(Optimizer(optimizers.adamw(), Schedule(0.1)))
    (before, _), (skipped, metrics), (after, _) = trained(update, [X, X * np.nan, X])
    assert np.isnan(metrics["loss"])
    assert skipped.step == 2
    jax.tree.map(assert_array_equal, skipped[1:], before[1:])
    jax.tree.map(assert_array_equal, after[1:], trained(update, [X, X])[-1][0][1:])


def test_float16_keeps_gradients_that_would_vanish():
    update = Update(sgd(1.0), loss_reduction=1e9)
    ((state, _),) = trained(update, [X], dtype="float16")
    assert np.float16(3 / 1e9) == 0
    assert_allclose(state.variables["a"], -40e-9, rtol=5e-3)


def test_float16_backs_off_until_nothing_overflows_and_grows_again():
    results = trained(Update(sgd(1e-3), loss_reduction="sum"), [X] * 1007, dtype="float16")
    scales = [metrics["loss_scale"] for _, metrics in results]
    assert scales[:7] == [2**15, 2**14, 2**13, 2**12, 2**11, 2**10, 2**10]
    assert results[4][0].variables["a"] == 0
    assert results[5][0].variables["a"] == pytest.approx(-0.04)
    assert scales[1004:] == [2**10, 2**11, 2**10]


def test_frozen_variables_stay_are_saved_once_and_resume(cli):
    toy = "--gin_file=configs/toy.gin"
    settings = {"FROZEN_VARIABLES": ["layer_0/.*"], "LEARNING_RATE_DECAY": "constant"}
    cli(toy, "--model_dir=unbroken", **settings, TRAIN_STEPS=4, LOG_PERIOD=1)
    cli(toy, "--model_dir=run", **settings, TRAIN_STEPS=2, LOG_PERIOD=1)
    cli("--model_dir=run", TRAIN_STEPS=4)
    assert_same_run("run", "unbroken", 4)
    assert not [name for name in saved_arrays("run", 4) if name.startswith("layer_0/")]
    first, last = make_run("configs/toy.gin").initial_variables(), mt.load("run").variables
    for name in first:
        assert np.array_equal(first[name], last[name]) == name.startswith("layer_0/")
    assert "FROZEN_VARIABLES: 'z' matches" in cli(toy, status=2, FROZEN_VARIABLES=["z"]).err
    assert "nothing to train" in cli(toy, status=2, FROZEN_VARIABLES=[".*"]).err
