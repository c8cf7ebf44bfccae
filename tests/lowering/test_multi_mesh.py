import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import meshtrain as mt
from tests.helpers import assert_same_run, losses, make_run, synthetic_batches, train_steps

X = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)
CLICKS = {
    "VOCAB_SIZE": 64,
    "EMBEDDING_SIZE": 4,
    "HIDDEN_SIZES": [8],
    "BATCH_SIZE": 32,
    "DROPOUT_RATE": 0.1,
}
TABLE_MESH = "configs/wide_deep_table_mesh.gin"


def mesh(shape, *numbers):
    return mt.Mesh(shape, [jax.devices()[n] for n in numbers or range(8)])


@pytest.mark.parametrize(
    ("first", "second", "shard"),
    [
        (("x:1,y:4", 0, 1, 2, 3), ("x:2,y:4",), (4, 1)),
        (("x:2,y:2", 0, 2, 4, 6), ("x:2,y:4",), (4, 1)),
        (("x:4,y:2",), ("x:4,y:2",), (2, 2)),
        (("x:2,y:1", 6, 7), ("x:1,y:2", 0, 1), (8, 2)),
    ],
    ids=["duplicated", "split further", "the same", "separate"],
)
def test_values_and_gradients_survive_a_move(first, second, shard):
    with mt.Graph() as graph:
        x = mt.placeholder("x", "a:8,b:4")
        before = mt.square(x)
        moved = mt.move(before, "second", {"a": "c", "b": "d"})
        with mt.on_mesh("second"):
            y = mt.sin(moved) * mt.get_variable("w", "d:4")
        back = mt.move(y, "first", {"c": "a", "d": "b"}) + x
        outputs = [before, moved, back, *mt.gradients([back], [x, graph.variables["w"]])]
    meshes = {"first": (mesh(*first), "a:x,b:y"), "second": (mesh(*second), "c:x,d:y")}
    lowering = mt.MultiMeshLowering(graph, meshes)
    variables = lowering.initialize()
    before, moved, back, x_gradient, w_gradient = lowering.compile(outputs)(variables, {"x": X})

    w = np.asarray(variables["w"])
    assert (
        moved.sharding.device_set
        == variables["w"].sharding.device_set
        == set(mesh(*second).devices)
    )
    assert moved.addressable_shards[0].data.shape == shard
    assert_allclose(back, np.sin(X**2) * w + X, atol=1e-6)
    assert_allclose(x_gradient, np.cos(X**2) * 2 * X * w + 1, atol=1e-5)
    assert_allclose(w_gradient, np.sin(X**2).sum(0), atol=1e-5)
    assert_allclose(mt.evaluate(outputs[2], {"x": X}), back, atol=1e-6)
    places = [
        [s.data.unsafe_buffer_pointer() for s in x.addressable_shards] for x in (before, moved)
    ]
    assert (places[0] == places[1]) == (first == second)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {
            "MESH_DEVICES": [0, 1, 2, 3],
            "table/Submesh.devices": [4, 6],
            "MICROBATCHES": 2,
            "ACTIVATION_DTYPE": "float16",
        },
    ],
    ids=["the same devices", "separate devices"],
)
def test_a_table_on_its_own_mesh_gives_the_one_device_losses(settings):
    whole = make_run(
        "configs/wide_deep.gin", **CLICKS, ACTIVATION_DTYPE=settings.get("ACTIVATION_DTYPE")
    )
    batches = synthetic_batches(whole, 5)
    _, found, state = train_steps(make_run(TABLE_MESH, devices=8, **CLICKS, **settings), batches)
    assert_allclose(found, train_steps(whole, batches)[1], atol=2e-4 if settings else 1e-6)
    for array in (state.variables["deep/table/embedding"], state.slots["deep/table/embedding/mu"]):
        assert array.addressable_shards[0].data.shape == (32 if settings else 8, 4)


@pytest.mark.slow
def test_it_trains_resumes_and_evaluates_through_the_ordinary_loop(cli):
    flags, settings = [f"--gin_file={TABLE_MESH}"], CLICKS | {"LOG_PERIOD": 1, "devices": 4}
    cli(*flags, "--model_dir=unbroken", **settings, TRAIN_STEPS=4)
    for steps in (2, 4):
        cli(*flags, "--model_dir=resumed", **settings, TRAIN_STEPS=steps)
    assert_same_run("resumed", "unbroken", 4)
    (row,) = cli("--model_dir=resumed", "--mode=eval", SUBMESHES=[], devices=1, status=0).rows
    assert row["loss"] == pytest.approx(losses("unbroken", "eval")[-1], abs=1e-6)
    assert "agree" in cli(*flags, "--mode=check", **settings).out


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"table/Submesh.operations": ["tabel/.*"]}, "matches no operation"),
        ({"table/Submesh.devices": [0, 9]}, "needs the devices"),
        (
            {"table/Submesh.layout": "vocab:rows,hidden_even:rows"},
            "on the mesh table: .*no tensor has",
        ),
        ({"MESH_SHAPE": "auto"}, "cannot go with SUBMESHES"),
    ],
)
def test_a_mesh_that_cannot_work_is_refused(settings, message):
    with pytest.raises(mt.UserError, match=message):
        make_run(TABLE_MESH, devices=8, **CLICKS, **settings)


def test_several_hosts_are_refused(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.raises(mt.UserError, match="on one host only"):
        mt.MultiMeshLowering(mt.Graph(), {"main": (mt.Mesh(),)})
