import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import meshtrain as mt

LAYERS = mt.Dimension("layers", 3)


@pytest.mark.parametrize(
    "options", [{"unroll": False}, {"unroll": True}, {"unroll": False, "remat": "full"}]
)
def test_repeat_is_a_loop_over_stacked_weights(options):
    with mt.Graph() as graph:
        x, shift = mt.constant([1.0, -1.0], "d:2"), mt.get_variable("shift", "d:2")
        y = mt.repeat(lambda x: mt.tanh(x * mt.get_variable("w", "d:2") + shift), x, LAYERS)
        gradients = mt.gradients([y], graph.trainable_variables)
    lowering = mt.Lowering(graph, **options)
    variables = lowering.initialize()

    def by_hand(shift, stacked):
        x = np.array([1.0, -1.0])
        for w in stacked:
            x = jax.numpy.tanh(x * w + shift)
        return x.sum()

    assert graph.variables["w"].shape == mt.Shape("layers:3,d:2")
    assert len(np.unique(variables["w"])) == 6
    expected = jax.grad(by_hand, (0, 1))(variables["shift"], variables["w"])
    for value, wanted in zip(lowering.compile(gradients)(variables), expected, strict=True):
        assert_allclose(value, wanted, rtol=1e-5)


def test_scan_shares_its_weights_and_stacks_its_outputs():
    def step(total, x):
        total = total * mt.get_variable("decay", []) + x
        return total, {"running": total}

    with mt.Graph():
        xs = mt.constant([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]], "batch:2,time:3")
        _, outputs = mt.scan(step, mt.zeros("batch:2"), xs.shape["time"], xs)
    running = mt.evaluate(outputs["running"], variables={"decay": 0.5})
    assert_allclose(running, [[1, 4], [2.5, 7], [4.25, 9.5]])


def test_side_outputs_leave_nested_subgraphs():
    def inner(x):
        seen = mt.get_variable("seen", [], trainable=False)
        mt.assign(seen, x)
        mt.add_loss("size", x)
        return x + 1

    def outer(x):
        return mt.recompute_grad(lambda x: mt.repeat(inner, x, mt.Dimension("inner", 2)), [x])

    with mt.Graph() as graph:
        mt.repeat(outer, mt.constant(0.0), LAYERS)
    assigned, (term,) = mt.evaluate((graph.assignments["seen"], graph.losses["size"]))
    assert_array_equal(assigned, [[0, 1], [2, 3], [4, 5]])
    assert_array_equal(term.total, assigned)


def test_each_layer_draws_its_own_random_values():
    with mt.Graph():
        _, drawn = mt.repeat(lambda x, _: (x, mt.random_normal("d:4")), mt.zeros([]), LAYERS, ())
    assert len(np.unique(mt.evaluate(drawn))) == 12


def test_while_loop_runs_until_its_condition_fails():
    def collatz(n, count):
        return mt.where(mt.equal(n % 2, 0), n // 2, 3 * n + 1), count + 1

    with mt.Graph():
        _, count = mt.while_loop(lambda n, _: n > 1, collatz, [mt.constant(27), mt.constant(0)])
    assert mt.evaluate(count) == 111


def test_while_loop_refuses_side_outputs_and_gradients():
    with mt.Graph():
        x = mt.constant(1.0)
        with pytest.raises(mt.UserError, match="cannot carry out"):
            mt.while_loop(lambda x: x < 9, lambda x: [mt.summary("x", x) or x + 1], [x])
        with pytest.raises(mt.UserError, match="has no gradient"):
            mt.gradients(mt.while_loop(lambda x: x < 9, lambda x: [x + 1], [x]), [x])


def test_a_tensor_cannot_escape_its_loop_or_change_shape_in_it():
    escaped = []
    with mt.Graph():
        mt.repeat(lambda x: escaped.append(x + 1) or x, mt.zeros([]), LAYERS)
        with pytest.raises(mt.UserError, match="belongs to a loop body"):
            escaped[0] * 2
        with pytest.raises(mt.UserError, match="must return the shapes"):
            mt.repeat(lambda x: x + mt.zeros("a:2"), mt.zeros([]), LAYERS)


def test_recompute_grad_on_two_devices():
    with mt.Graph() as graph:
        x = mt.constant([5.0, 10.0], "a:2")
        y = mt.recompute_grad(lambda x: x * x + x, [x])
        (gradient,) = mt.gradients([y], [x], [mt.constant([2.0, 3.0], "a:2")])
    value, gradient = mt.Lowering(graph, mt.Mesh("all:2"), "a:all").compile([y, gradient])({})
    assert_array_equal(value, [30, 110])
    assert_array_equal(gradient, [22, 63])


def test_gradients_of_gradients_and_through_another_x():
    with mt.Graph():
        x, unused = mt.constant(2.0), mt.constant(1.0)
        square = x * x
        by_x, by_square, by_unused = mt.gradients([square * x], [x, square, unused])
        (second,) = mt.gradients([by_x], [x])
    assert mt.evaluate([by_x, by_square, by_unused, second]) == [12, 2, 0, 12]


def test_a_region_is_computed_once_for_its_value_and_its_gradient():
    with mt.Graph() as graph:
        x = mt.placeholder("x", [])
        y = mt.repeat(mt.sin, x, LAYERS)
        run = mt.Lowering(graph, unroll=False).compile([y, mt.gradients([y], [x])])
    assert run.lower({}, {"x": 1.0}).as_text().count("stablehlo.sine") == 1
