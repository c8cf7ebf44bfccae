"""The chunked delta rule against its definition, a token at a time in NumPy."""

import jax
import jax.extend
import numpy as np
import pytest
from numpy.testing import assert_allclose

import meshtrain as mt
from meshtrain.layers.delta_rule import delta_rule


def build(length, depth):
    rows = f"batch:1,length:{length}"
    shapes = [f"{rows},heads:2,_d_{x}:{depth}" for x in ("key", "key", "value")]
    with mt.Graph() as graph:
        operands = [
            mt.placeholder(name, shape)
            for name, shape in zip("qkvgb", [*shapes, *[f"{rows},heads:2"] * 2], strict=True)
        ]
        output, state = delta_rule(*operands, mt.placeholder("starts", rows, bool))
        return graph, [output, state], mt.gradients([mt.sin(output)], operands)


@pytest.mark.parametrize("keys", ["random", "all alike"])
def test_against_the_recurrence(keys):
    """Keys that are alike make the triangular system as hard as it gets."""
    rng, length = np.random.default_rng(0), 150
    q, k, v = rng.normal(size=(3, length, 2, 4))
    k = np.ones_like(k) if keys == "all alike" else k
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    log_decay, strength = -0.05 * rng.random((length, 2)), rng.uniform(0.8, 1, (length, 2))
    starts = np.isin(np.arange(length), [0, 5, 6, 128])

    state, expected = np.zeros((2, 4, 4)), []
    for i in range(length):
        state = state * np.exp(log_decay[i])[:, None, None] * ~starts[i]
        change = strength[i, :, None] * (v[i] - np.einsum("hk,hkv->hv", k[i], state))
        state = state + k[i, :, :, None] * change[:, None]
        expected.append(np.einsum("hk,hkv->hv", q[i], state))

    inputs = {"q": q, "k": k, "v": v, "g": log_decay, "b": strength, "starts": starts}
    found = mt.evaluate(build(length, 4)[1], {name: x[None] for name, x in inputs.items()})
    assert_allclose(found[0][0], expected, atol=1e-4)
    assert_allclose(found[1][0], state, atol=1e-4)


def multiplications(jaxpr):
    count = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            reduced = equation.params["dimension_numbers"][0][0]
            depth = np.prod([equation.invars[0].aval.shape[axis] for axis in reduced])
            count += equation.outvars[0].aval.size * depth
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            count += equation.params.get("length", 1) * multiplications(inner)
    return count


@pytest.mark.slow
def test_memory_and_arithmetic_are_linear_in_the_length():
    def costs(length):
        graph, _, gradients = build(length, 64)
        lowering = mt.Lowering(graph)
        inputs = {name: lowering.abstract(x) for name, x in graph.placeholders.items()}
        traced = jax.jit(lowering.function(gradients)).trace({}, inputs)
        memory = traced.lower().compile().memory_analysis().temp_size_in_bytes
        return np.array([memory, multiplications(traced.jaxpr.jaxpr)])

    growth = costs(10240) / costs(1024)
    print(f"memory grows {growth[0]:.1f} times, and arithmetic {growth[1]:.1f} times")
    assert (growth > 8).all()
    assert (growth <= 12).all()
