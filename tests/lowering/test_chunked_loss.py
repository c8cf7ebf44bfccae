"""A loss in chunks has the whole loss's gradients, and moves the embedding table once at most."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from meshtrain.lowering.collectives import collectives
from tests.helpers import TINY, make_run, slow, synthetic_batches, train_steps

VOCAB = 512
SETTINGS = TINY | {
    "NUM_LAYERS": 1,
    "VOCAB_SIZE": VOCAB,
    "TASK_FEATURE_LENGTHS": {"targets": 32},
    "WARMUP_STEPS": 0,
    "Z_LOSS": 0.01,
}
FSDP = {"STORAGE_LAYOUT": "d_model:batch"}


def changes_of_a_step(devices, **settings):
    """SGD's, which are the gradients but for a factor."""
    run = make_run("configs/lm.gin", "optimizers/sgd.gin", devices=devices, **SETTINGS | settings)
    initial, (loss,), state = train_steps(run, synthetic_batches(run, 1))
    return loss, jax.tree.map(np.subtract, jax.device_get(state.variables), initial)


@pytest.mark.parametrize(
    ("devices", "settings"),
    [
        (4, FSDP | {"MESH_SHAPE": "batch:2,model:2", "MICROBATCHES": 2}),
        slow(1, {}),
        slow(4, FSDP),
        slow(4, {"MESH_SHAPE": "context:2,batch:2"}),
        slow(4, {"STORAGE_LAYOUT": "vocab:batch"}),
    ],
)
def test_the_gradients_are_those_of_one_chunk_on_one_device(devices, settings):
    expected_loss, expected = changes_of_a_step(1, LOSS_CHUNKS=1)
    loss, found = changes_of_a_step(devices, LOSS_CHUNKS=4, **settings)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    for name, change in expected.items():
        assert np.abs(change).max() > 0
        assert_allclose(found[name], change, atol=2e-7 + 1e-3 * np.abs(change).max(), err_msg=name)


def test_the_table_is_gathered_once_and_its_gradient_is_summed_once():
    """It serves the logits. The tokens are looked up where it is stored."""
    run = make_run("configs/lm.gin", devices=4, LOSS_CHUNKS=4, **SETTINGS | FSDP)
    compiled = run.train_step.lower().compile()
    of_table = [(x.kind, x.times) for x in collectives(compiled) if VOCAB in x.sizes]
    assert sorted(of_table) in (
        [("all-gather", 1), ("all-reduce", 1)],  # A CPU has no reduce-scatter.
        [("all-gather", 1), ("reduce-scatter", 1)],
    )


def test_the_logits_are_computed_once():
    run = make_run("configs/lm.gin", LOSS_CHUNKS=4, **SETTINGS)
    lines = run.train_step.lower().as_text().splitlines()
    # The logits, and the gradients of the table and of the hidden states.
    assert sum("dot_general" in line and f"{VOCAB}x" in line for line in lines) == 3


@pytest.mark.slow
def test_many_chunks_lose_no_precision_in_bfloat16():
    def gradient(chunks):
        settings = {"TASK_FEATURE_LENGTHS": {"targets": 256}, "Embedding.tied": False}
        _, changes = changes_of_a_step(
            1, ACTIVATION_DTYPE="bfloat16", LOSS_CHUNKS=chunks, **settings
        )
        (table,) = (x for name, x in changes.items() if "output_embedding" in name)
        return table

    whole = gradient(1)
    assert np.linalg.norm(gradient(128) - whole) < 0.005 * np.linalg.norm(whole)


@pytest.mark.slow
def test_a_pipeline_holds_one_gradient_of_the_table():
    def temporary_bytes(microbatches):
        settings = SETTINGS | {
            "NUM_LAYERS": 2,
            "VOCAB_SIZE": 32768,
            "D_MODEL": 256,
            "BATCH_SIZE": 16,
        }
        settings |= {"MESH_SHAPE": "stage:2", "LOSS_CHUNKS": 8, "MICROBATCHES": microbatches}
        run = make_run("configs/lm.gin", devices=2, **settings)
        return run.train_step.lower().compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(16) < 1.1 * temporary_bytes(2)
