"""The dense layer's transforms, tried with a small low-rank adapter and with rounded weights."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import meshtrain as mt
from meshtrain.layers.lora import LoRA
from meshtrain.layers.transforms import Transform, transforming

RANK = mt.Dimension("_rank", 2)


class LowRank(Transform):
    """Adds `x . down . up` to every projection but those named `plain`."""

    def product(self, inner, projection, x, kernel):
        y = inner(projection, x, kernel)
        if projection.name.endswith("plain/kernel"):
            return y
        options = {"expert_dims": projection.expert_dims, "use_bias": False}
        hidden = mt.layers.dense(x, RANK, projection.reduced_dims, name="down", **options)
        return y + mt.layers.dense(hidden, projection.new_dims, name="up", **options)


class Signs(Transform):
    """Multiplies by the signs of the weights, and then squashes the product."""

    def kernel(self, inner, projection):
        return mt.sign(inner(projection))

    def product(self, inner, projection, x, kernel):
        return mt.tanh(inner(projection, x, kernel))


def random_arrays(graph):
    """An input, and variables whose biases are not zero either."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=graph.placeholders["x"].shape.sizes).astype("float32")
    sizes = {name: variable.shape.sizes for name, variable in graph.variables.items()}
    return x, {name: rng.normal(0, 0.5, size).astype("float32") for name, size in sizes.items()}


def test_an_adapter_changes_the_product_before_the_bias_and_the_activation():
    with mt.Graph() as graph, transforming([LowRank()]):
        x = mt.placeholder("x", "heads:3,batch:5,experts:2,d_kv:4")
        y = mt.layers.dense(
            x, "a:6,b:7", ["heads", "d_kv"], "experts", activation=mt.tanh, name="p"
        )
    x, w = random_arrays(graph)
    merged = w["p/kernel"] + np.einsum("ehkr,erab->ehkab", w["p/down/kernel"], w["p/up/kernel"])
    expected = np.tanh(np.einsum("hnek,ehkab->neab", x, merged) + w["p/bias"])
    assert_allclose(mt.evaluate(y, {"x": x}, w), expected, atol=1e-5)


def test_repeat_stacks_an_adapters_variables_on_a_mesh():
    def block(x):
        x = mt.layers.dense(x, "d:4", use_bias=False, activation=mt.tanh, name="p")
        return mt.layers.dense(x, "d:4", use_bias=False, name="plain")

    with mt.Graph() as graph, transforming([LowRank()]):
        y = mt.repeat(block, mt.placeholder("x", "batch:6,d:4"), mt.Dimension("layers", 3))
    assert list(graph.variables) == ["p/kernel", "p/down/kernel", "p/up/kernel", "plain/kernel"]
    assert graph.variables["p/down/kernel"].shape == mt.Shape("layers:3,_d:4,_rank:2")

    x, w = random_arrays(graph)
    expected = x
    for kernel, down, up, plain in zip(*w.values(), strict=True):
        expected = np.tanh(expected @ (kernel + down @ up)) @ plain
    lowering = mt.Lowering(graph, mt.Mesh("rows:2,cols:2"), "batch:rows,d:cols", unroll=False)
    assert_allclose(lowering.compile(y)(w, {"x": x}), expected, atol=1e-5)


def test_an_adapter_ends_with_its_block_even_after_an_error():
    with mt.Graph() as graph:
        x = mt.ones("d:4")
        with pytest.raises(mt.UserError), transforming([LowRank()]):
            mt.layers.dense(x, "e:3", "absent")
        mt.layers.dense(x, "e:3", name="after")
    assert list(graph.variables) == ["after/kernel", "after/bias"]


@pytest.mark.parametrize("lora_is_outermost", [True, False])
def test_transforms_compose_in_their_order(lora_is_outermost):
    transforms = [Signs(), LoRA(rank=2, alpha=6)]
    with mt.Graph() as graph, transforming(transforms if lora_is_outermost else transforms[::-1]):
        y = mt.layers.dense(mt.placeholder("x", "batch:5,d:4"), "e:3", use_bias=False, name="p")
    x, w = random_arrays(graph)
    plain, change = x @ np.sign(w["p/kernel"]), 3 * x @ w["p/lora_a"] @ w["p/lora_b"]
    expected = np.tanh(plain) + change if lora_is_outermost else np.tanh(plain + change)
    assert_allclose(mt.evaluate(y, {"x": x}, w), expected, atol=1e-5)
