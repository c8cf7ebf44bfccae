import jax
import jax.numpy as jnp
import pytest
from numpy.testing import assert_allclose

import meshtrain as mt


def test_a_name_shares_a_variable_and_another_shape_is_an_error():
    with mt.Graph() as graph:
        with mt.variable_scope("layer"):
            mt.get_variable("w", "a:2")
        mt.get_variable("layer/w", "a:2")
        mt.get_variable("count", [], trainable=False)
        with pytest.raises(mt.UserError, match=r"layer/w was made as \[a=2\].*as \[a=3\]"):
            mt.get_variable("layer/w", "a:3")
    assert [v.name for v in graph.all_variables] == ["layer/w", "count"]
    assert [v.name for v in graph.trainable_variables] == ["layer/w"]


def test_the_three_dtypes():
    with mt.Graph(mt.VariableDType("float32", "float16", "bfloat16")) as graph:
        w = mt.get_variable("w", "a:2")
    lowering = mt.Lowering(graph)
    variables = lowering.initialize()
    assert variables["w"].dtype == jnp.float16
    assert lowering.compile(w)(variables).dtype == jnp.bfloat16


def test_the_default_initializer_scales_by_the_inputs():
    with mt.Graph():
        w = mt.get_variable("w", "i:400,h:5,k:10", input_dims="i")
    assert_allclose(mt.evaluate(w).std(), 0.05, rtol=0.03)


def test_a_gradient_covers_every_read_of_a_variable():
    with mt.Graph():
        first, second = (
            mt.get_variable("w", [], initializer=jax.nn.initializers.constant(3)) for _ in range(2)
        )
        (gradient,) = mt.gradients([first * second], [first])
    assert mt.evaluate(gradient) == 6


def test_a_trained_variable_cannot_be_assigned():
    with mt.Graph(), pytest.raises(mt.UserError, match="trainable=False"):
        mt.assign(mt.get_variable("w", []), mt.constant(1.0))
