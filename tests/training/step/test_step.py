import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from meshtrain.data.rows.packing import make_rows, select_rows
from tests.helpers import TENSOR_PARALLEL, TINY, collectives, make_run, slow, train_steps

BERT = TINY | {
    "BATCH_SIZE": 32,
    "NUM_HEADS": 8,
    "DROPOUT_RATE": 0.1,
    "WARMUP_STEPS": 0,
    "TASK_FEATURE_LENGTHS": {"targets": 16},
    "Transformer.attention_dropout_rate": 0.1,
    "Parallelism.unroll": False,
}
QUERY = "encoder/layer_0/attention/query/kernel"


@functools.cache
def one_device():
    """Ten packed batches whose rows differ in their number of tokens, and training on them."""
    run, rng = make_run("configs/bert.gin", **BERT), np.random.default_rng(0)
    examples = [{"targets": rng.integers(5, 40, rng.integers(3, 14))} for _ in range(900)]
    rows = make_rows(examples, run.model.features(), run.corpus.encoder.token_ids, pack=True)
    order = rng.permutation(len(rows["targets"]))
    batches = [select_rows(rows, order[32 * i : 32 * (i + 1)]) for i in range(10)]
    return batches, *train_steps(run, batches)[:2]


@pytest.mark.parametrize(
    ("settings", "query_shard"),
    [
        slow({"MESH_SHAPE": "batch:8"}, (2, 16, 8, 2)),
        slow({"MESH_SHAPE": "model:8", "LAYOUT": TENSOR_PARALLEL}, (2, 16, 1, 2)),
        slow({"MESH_SHAPE": "batch:4,model:2"}, (2, 16, 4, 2)),
        slow({"STORAGE_LAYOUT": "d_model:batch"}, (2, 2, 8, 2)),
        ({"MICROBATCHES": 4}, (2, 16, 8, 2)),
        (
            {"REMAT": "full", "MESH_SHAPE": "batch:4,model:2", "STORAGE_LAYOUT": "d_model:batch"},
            (2, 4, 4, 2),
        ),
    ],
    ids=["data", "tensor", "both", "fully sharded", "microbatches", "remat"],
)
def test_eight_devices_give_the_losses_of_one(settings, query_shard):
    batches, expected_initial, expected = one_device()
    run = make_run("configs/bert.gin", devices=8, **BERT | settings)
    initial, values, state = train_steps(run, batches)
    assert expected[-1] < expected[0] - 0.3
    assert_allclose(values, expected, rtol=0, atol=1e-4)
    jax.tree.map(assert_array_equal, initial, expected_initial)
    for array in (state.variables[QUERY], state.slots[f"{QUERY}/mu"], state.slots[f"{QUERY}/nu"]):
        assert [shard.data.shape for shard in array.addressable_shards] == [query_shard] * 8


@pytest.mark.slow
def test_bfloat16_keeps_float32_weights_and_nearly_the_losses():
    batches, _, expected = one_device()
    run = make_run("configs/bert.gin", **BERT, ACTIVATION_DTYPE="bfloat16")
    _, values, state = train_steps(run, batches)
    assert 0 < np.abs(np.subtract(values, expected)).max() < 0.03
    assert {x.dtype for x in state.variables.values()} == {jnp.dtype("float32")}
    products = [
        op for op in run.lowering.graph.operations if op.kind in ("contraction", "attention")
    ]
    assert {op.inputs[0].dtype for op in products} == {jnp.dtype("bfloat16")}


def test_the_state_is_donated_and_microbatches_need_no_all_to_all():
    run = make_run("configs/bert.gin", devices=8, **BERT | {"MICROBATCHES": 4})
    compiled = run.train_step.lower().compile()
    state = jax.tree.leaves(run.train_step.abstract_state)
    assert compiled.memory_analysis().alias_size_in_bytes == 4 * sum(
        math.prod(x.shape) for x in state
    )
    assert collectives(compiled, "all-reduce")
    assert not collectives(compiled, "all-to-all")


@pytest.mark.slow
def test_rematerialisation_saves_memory():
    def temporary_bytes(remat):
        run = make_run("configs/bert.gin", **BERT | {"NUM_LAYERS": 12, "REMAT": remat})
        return run.train_step.lower().compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes("full") < temporary_bytes("projections") < temporary_bytes("none") / 2


def test_the_program_does_not_grow_with_depth():
    shallow, deep = (
        len(make_run("configs/bert.gin", **BERT | {"NUM_LAYERS": n}).train_step.lower().as_text())
        for n in (2, 24)
    )
    assert deep < 1.05 * shallow
