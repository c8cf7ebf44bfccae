import jax
import jax.numpy as jnp
import numpy as np
import pytest

import meshtrain as mt
from meshtrain.lowering import cpu_products as products


def product_of(x_shape, w_shape, y_shape, dtype="float32", y_dtype=None):
    with mt.Graph() as graph:
        x, w = mt.placeholder("x", x_shape, dtype), mt.placeholder("w", w_shape, dtype)
        return graph, mt.einsum([x, w], y_shape, dtype=y_dtype)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "y_shape", "formula", "layout"),
    [
        ("b:4,l:6,d:2", "d:2,f:8", "b,l,f", "bld,df->blf", "b:x,f:y"),
        ("b:4,l:6,d:2", "f:8,d:2", "f,b,l", "bld,fd->fbl", "b:x,l:y"),
        ("b:4,h:2,l:6,k:4", "k:4,h:2,d:3", "b,l,d", "bhlk,khd->bld", "b:x,h:y"),
        ("d:4", "d:4,f:6", "f", "d,df->f", "d:x,f:y"),
        ("b:4,d:2", "f:6", "b,d,f", "bd,f->bdf", "b:x,f:y"),
        ("b:4,e:2,d:2", "e:2,d:2,f:6", "b,e,f", "bed,edf->bef", "e:x,d:y"),
    ],
)
def test_the_gradients_are_those_of_einsum(monkeypatch, x_shape, w_shape, y_shape, formula, layout):
    monkeypatch.setattr(products, "_FEWEST_FLOPS", 0)
    graph, y = product_of(x_shape, w_shape, y_shape.split(","))
    function = mt.Lowering(graph, mt.Mesh("x:2,y:2"), layout).for_training_step().function(y)
    random = np.random.default_rng(0)
    x, w, dy = (random.normal(size=z.shape.sizes).astype("f") for z in (*y.operation.inputs, y))

    got = jax.jit(jax.grad(lambda inputs: (function({}, inputs) * dy).sum()))({"x": x, "w": w})

    x_axes, w_axes, y_axes = formula.replace("->", ",").split(",")
    dx = np.einsum(f"{y_axes},{w_axes}->{x_axes}", dy, w)
    dw = np.einsum(f"{y_axes},{x_axes}->{w_axes}", dy, x)
    np.testing.assert_allclose(got["x"], dx, atol=1e-5)
    np.testing.assert_allclose(got["w"], dw, atol=1e-5)


def logits_and_inputs(dtype="float32"):
    graph, y = product_of("b:4,l:96,d:64", "v:2048,d:64", ["b", "l", "v"], dtype, "float32")
    inputs = {x.name: jax.ShapeDtypeStruct(x.shape.sizes, dtype) for x in y.operation.inputs}
    return mt.Lowering(graph), y, inputs


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_gradient_of_the_logits_is_not_transposed(dtype):
    lowering, y, inputs = logits_and_inputs(dtype)
    function = lowering.for_training_step().function(y)
    gradient = jax.jit(jax.grad(lambda inputs: jnp.sin(function({}, inputs)).sum()))
    text = gradient.lower(inputs).compile().as_text()
    assert "[384,2048]" in text
    assert "[2048,384]" not in text


def test_outside_a_training_step_a_product_has_a_forward_mode():
    lowering, y, inputs = logits_and_inputs()
    lowering.for_training_step()
    ones = jax.tree.map(jnp.ones_like, inputs)
    _, tangent = jax.jvp(lambda inputs: lowering.function(y)({}, inputs), [ones], [ones])
    np.testing.assert_array_equal(tangent, 2 * 64)
