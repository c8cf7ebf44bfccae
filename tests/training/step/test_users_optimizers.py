"""An optax transformation as `OPTIMIZER`, against optax applied by hand."""

import gin
import jax
import numpy as np
import optax
import pytest

import meshtrain as mt
from tests.helpers import TINY, assert_same_run, make_run, synthetic_batches, train_steps

gin.external_configurable(optax.lion, "lion", module="optax")
CONSTANT = {"WARMUP_STEPS": 0, "LEARNING_RATE_DECAY": "constant"}
SMALL = TINY | {"NUM_LAYERS": 1, "CLIP_NORM": None, "TASK_FEATURE_LENGTHS": {"targets": 8}}


@gin.register
def clipped_momentum():
    def is_kernel(weights):
        return {name: name.endswith("kernel") for name in weights}

    decay = optax.add_decayed_weights(0.5, mask=is_kernel)
    return optax.chain(optax.clip_by_global_norm(0.1), decay, optax.sgd(lambda n: 1 / (n + 2), 0.9))


def by_hand(run, transformation, weights, batches):
    state, gradients_of = transformation.init(weights), jax.jit(run.train_step.gradients)
    for step, batch in enumerate(batches):
        changes, state = transformation.update(
            gradients_of(weights, batch, step)[0], state, weights
        )
        weights = optax.apply_updates(weights, changes)
    return weights


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"OPTIMIZER": "@lion()", "LEARNING_RATE": 0.01, **CONSTANT}, optax.lion(0.01)),
        ({"OPTIMIZER": "@clipped_momentum()"}, clipped_momentum()),
    ],
)
def test_a_registered_transformation_is_applied_whole_and_sharded(settings, expected):
    mesh = {"MESH_SHAPE": "batch:2,model:2", "STORAGE_LAYOUT": "d_model:batch"}
    run = make_run("configs/lm.gin", devices=4, **SMALL, **mesh, **settings)
    batches = synthetic_batches(run, 2)
    initial, _, state = train_steps(run, batches)
    for name, weights in by_hand(run, expected, initial, batches).items():
        # Lion takes a sign, so rounding can flip an entry whose gradient is nearly zero.
        assert np.isclose(state.variables[name], weights, atol=1e-5).mean() > 0.995
        (slot,) = (x for key, x in state.slots.items() if key in (f"{name}/mu", f"{name}/trace"))
        assert slot.sharding == state.variables[name].sharding


def test_a_rate_that_is_bound_to_the_optimizer_is_the_runs():
    run = make_run("configs/lm.gin", OPTIMIZER="@lion()", **{"lion.learning_rate": 0.25}, **SMALL)
    assert run.experiment.update.optimizer.schedule.peak == 0.25


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"OPTIMIZER": "@lion()", "lion.learning_rate": 1, "LEARNING_RATE": 2}, "Set only one"),
        ({"OPTIMIZER": "@clipped_momentum()", "LEARNING_RATE": 2}, "has no effect"),
        ({"OPTIMIZER": "@clipped_momentum"}, "It takes a rule"),
        ({"OPTIMIZER": "@lion", "OFFLOAD": "optimizer"}, "a layer at a time"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(settings, message):
    with pytest.raises(mt.UserError, match=message):
        make_run("configs/lm.gin", **SMALL, **settings).train_step  # noqa: B018


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["@lion()", "@clipped_momentum()", "@muon()"])
def test_a_run_resumes_as_if_unbroken(cli, optimizer):
    flags = "--gin_file=configs/lm.gin", "--gin.MIXTURE_OR_TASK_NAME=synthetic"
    settings = SMALL | {"OPTIMIZER": optimizer, "LOG_PERIOD": 1}
    cli(*flags, "--model_dir=whole", TRAIN_STEPS=4, **settings)
    cli(*flags, "--model_dir=broken", TRAIN_STEPS=2, **settings)
    cli("--model_dir=broken", TRAIN_STEPS=4)
    assert_same_run("whole", "broken", 4)
