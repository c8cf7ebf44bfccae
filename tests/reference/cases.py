"""Checks a graph against one of the reference files."""

import json
import pathlib

import numpy as np
from numpy.testing import assert_allclose

import meshtrain as mt


def load(name):
    return json.loads((pathlib.Path(__file__).parent / f"{name}.json").read_text())


def array(tensor):
    return np.array(tensor["data"], tensor["dtype"]).reshape([size for _, size in tensor["dims"]])


def check(name, build, layout="", weights=None, renames=None):
    """Compares values and gradients, on one device and with `layout` on a mesh that it fits.

    Args:
        build: From the input tensors by name to a dict of outputs.
        layout: Rules such as "batch:2,d:3", which give each dimension an axis of that size.
        weights: For each of our variables, their weight and how to rearrange its array, if at all.
        renames: Our names for their dimensions.
    """
    case, weights, renames = load(name), weights or {}, renames or {}

    def shape(tensor):
        return mt.Shape([(renames.get(dim, dim), size) for dim, size in tensor["dims"]])

    with mt.Graph() as graph:
        inputs = {k: mt.placeholder(k, shape(x), x["dtype"]) for k, x in case["inputs"].items()}
        outputs = build(**inputs)
        assert {k: y.shape for k, y in outputs.items()} == {
            k: shape(y) for k, y in case["outputs"].items()
        }
        cotangents = {
            k: mt.constant(array(x), shape(x)) for k, x in case.get("cotangents", {}).items()
        }
        sources = {k: x for k, x in inputs.items() if k in case.get("gradients", {})}
        sources |= {v.name: v for v in graph.trainable_variables}
        found = (
            mt.gradients(
                [outputs[k] for k in cotangents], list(sources.values()), list(cotangents.values())
            )
            if cotangents
            else []
        )

    def ours(section, variable):
        theirs, rearrange = (
            weights[variable]
            if isinstance(weights[variable], tuple)
            else (weights[variable], np.asarray)
        )
        value, sizes = (
            rearrange(array(case[section][theirs])),
            graph.variables[variable].shape.sizes,
        )
        if "vocab" in graph.variables[variable].shape:
            value = np.pad(value, [(0, sizes[0] - len(value)), (0, 0)])
        return value.reshape(sizes)

    expected = {k: array(y) for k, y in case["outputs"].items()}
    expected |= {
        f"d {k}": ours("gradients", k) if k in weights else array(case["gradients"][k])
        for k in sources
    }
    wanted = outputs | {f"d {k}": gradient for k, gradient in zip(sources, found, strict=True)}
    for k in weights:
        if weights[k] in case.get("state_after", {}):
            expected[f"new {k}"], wanted[f"new {k}"] = ours("state_after", k), graph.assignments[k]
    variables = {k: ours("weights", k) for k in graph.variables}
    feeds = {k: array(x) for k, x in case["inputs"].items()}
    for axes in (mt.Shape(), mt.Shape(layout)):
        lowering = mt.Lowering(graph, mt.Mesh(axes), {dim: dim for dim in axes.names})
        for k, value in lowering.compile(wanted)(variables, feeds).items():
            assert_allclose(value, expected[k], rtol=2e-4, atol=2e-5, err_msg=f"{k} on {axes}")
