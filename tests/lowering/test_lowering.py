import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import meshtrain as mt


def classifier(hidden_size=1024):
    batch, rows, cols = mt.Shape("batch:100,rows:28,cols:28")
    hidden, classes = mt.Dimension("hidden", hidden_size), mt.Dimension("classes", 10)
    with mt.Graph() as graph:
        images = mt.placeholder("images", [batch, rows, cols])
        labels = mt.placeholder("labels", [batch], dtype="int32")
        w1 = mt.get_variable("w1", [rows, cols, hidden])
        w2 = mt.get_variable("w2", [hidden, classes])
        h = mt.relu(mt.einsum([images, w1], [batch, hidden]))
        logits = mt.einsum([h, w2], [batch, classes])
        loss = mt.reduce_mean(mt.layers.softmax_cross_entropy_with_logits(logits, labels, classes))
    return graph, logits, loss


def shard_sizes(array):
    return {shard.data.shape for shard in array.addressable_shards}


def test_a_split_classifier_agrees_with_numpy():
    graph, logits, loss = classifier()
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(100, 28, 28)), rng.integers(0, 10, 100)
    lowering = mt.Lowering(graph, mt.Mesh("x:2,y:2"), layout="batch:x,hidden:y")
    variables = lowering.initialize(seed=0)
    run = lowering.compile([logits, loss])
    logits_value, loss_value = run(variables, {"images": x, "labels": y})

    expected = np.maximum(np.tensordot(x, variables["w1"]), 0) @ np.asarray(variables["w2"])
    assert_allclose(logits_value, expected, atol=1e-4)
    assert_allclose(
        loss_value, np.mean(np.log(np.exp(expected).sum(1)) - expected[range(100), y]), rtol=1e-5
    )
    assert shard_sizes(variables["w1"]) == {(28, 28, 512)}
    assert shard_sizes(logits_value) == {(50, 10)}


def test_storage_rules_split_variables_further_and_pass_over_a_used_axis():
    graph, *_ = classifier(8)
    lowering = mt.Lowering(
        graph, mt.Mesh("x:2,y:-1"), {"batch": "x", "hidden": "y"}, "rows:x;hidden:x"
    )
    variables = lowering.initialize()
    assert shard_sizes(variables["w1"]) == {(14, 28, 2)}
    assert shard_sizes(variables["w2"]) == {(1, 10)}
    for name, value in mt.Lowering(graph).initialize().items():
        assert_array_equal(variables[name], value)


def test_a_lowered_graph_is_a_plain_jax_function():
    with mt.Graph() as graph:
        y = mt.reduce_sum(mt.square(mt.get_variable("w", "a:2")))
    gradient = jax.grad(mt.Lowering(graph).function(y))({"w": np.array([1.0, 2.0])})
    assert_array_equal(gradient["w"], [2, 4])


@pytest.mark.parametrize(
    ("mesh", "layout", "message"),
    [
        ("x:16", "batch:x", "needs 16 devices, but there are 8"),
        ("x:-1,y:-1", "", "more than one size of -1"),
        (
            "x:8",
            "hidden:x",
            r"w1 .*12 is not divisible by x=8 \(test_lowering.py:\d+\).*: 2, 3, 4, 6, 12\.",
        ),
        ("x:2", "batch:x,hidden:x", "two dimensions of"),
        ("x:2,y:2", "batch:x", "y=2 splits nothing"),
        ("x:2", "hiden:x", r"Did you mean hidden\?"),
        ("data:2", "batch:dta", r"Did you mean data\?"),
        ("x:2,y:2", "batch:x,batch:y", r"batch:data\+fsdp"),
        ("x:8,y:1", "hidden:x,clases:y", "2 faults"),
    ],
)
def test_a_bad_layout_is_refused(mesh, layout, message):
    with pytest.raises(mt.UserError, match=message):
        mt.Lowering(classifier(12)[0], mt.Mesh(mesh), layout)


@pytest.mark.parametrize("rules", [{"storage_layout": "layers:x"}, {"layout": "d:x"}])
def test_a_dimension_that_an_operation_needs_whole_is_not_split(rules):
    with mt.Graph() as graph:
        y = mt.repeat(
            lambda x: x * mt.get_variable("w", x.shape),
            mt.ones("c:2,d:4"),
            mt.Dimension("layers", 2),
        )
        mt.top_k(y, "d", mt.Dimension("k", 1))
    with pytest.raises(mt.UserError, match="needs whole"):
        mt.Lowering(graph, mt.Mesh("x:2"), **rules)


def test_remat_is_refused_where_it_would_do_nothing():
    with pytest.raises(mt.UserError, match="this model has none"):
        mt.Lowering(classifier(8)[0], remat="full")


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"idz": [1, 2]}, "no value was given"),
        ({"ids": [1]}, r"sizes \(1,\)"),
        ({"ids": [0.5, 1]}, "holds int32"),
    ],
)
def test_a_wrong_input_is_named(inputs, message):
    with mt.Graph():
        ids = mt.placeholder("ids", "a:2", "int32")
    with pytest.raises(mt.UserError, match=message):
        mt.evaluate(ids, inputs)
