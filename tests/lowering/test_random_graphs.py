"""Any graph under any legal layout gives the values and gradients of one device."""

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import meshtrain as mt
from meshtrain.lowering.sharding.checks import dimension_names, split_faults
from meshtrain.lowering.sharding.layout import Layout
from tests.random_graphs import random_graph


@pytest.mark.slow
@hypothesis.settings(max_examples=6, phases=[hypothesis.Phase.generate])
@hypothesis.given(st.integers(0, 10**6), st.sampled_from(["x:2,y:2", "x:4,y:2", "x:2,y:2,z:2"]))
@hypothesis.example(143, "x:4,y:2")  # XLA rounds the input of a maximum in two ways.
def test_a_layout_never_changes_a_result(seed, mesh_shape):
    rng, mesh = np.random.default_rng(seed), mt.Mesh(mesh_shape)
    graph, output = random_graph(rng, operations=8)
    with graph:
        sources = [*graph.placeholders.values(), *graph.trainable_variables]
        outputs = [output, *mt.gradients([mt.sin(output)], sources)]

    rules, storage = {}, {}
    stored = sorted({name for variable in graph.all_variables for name in variable.shape.names})
    for table, names in ((rules, sorted(dimension_names(graph))), (storage, stored)):
        for name in rng.permutation(names).tolist():
            table[name] = rng.permutation(mesh.shape.names)[: rng.integers(1, 3)].tolist()
            layout = Layout(mesh.shape, mt.LayoutRules(rules), mt.LayoutRules(storage))
            if any(split_faults(graph, layout)):
                del table[name]
    used = {axis for axes in (*rules.values(), *storage.values()) for axis in axes}
    hypothesis.assume(rules)

    inputs = {name: rng.normal(size=x.shape.sizes) for name, x in graph.placeholders.items()}
    mesh = mt.Mesh([axis for axis in mesh.shape if axis.name in used])
    lowering = mt.Lowering(graph, mesh, rules, storage)
    found = jax.device_get(lowering.compile(outputs)(lowering.initialize(), inputs))
    for value, expected in zip(found, mt.evaluate(outputs, inputs), strict=True):
        assert_allclose(value, expected, atol=1e-4 * max(1, np.abs(expected).max()))
