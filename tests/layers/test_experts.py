"""The experts layer against a loop over tokens, on one device and on many."""

import functools
import math

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import meshtrain as mt
from meshtrain.layers.lora import LoRA
from meshtrain.layers.transforms import transforming
from meshtrain.planning.cost.flops import training_flops
from meshtrain.training.step.terms import scalars, terms_of
from tests.helpers import collectives, slow

BATCH, LENGTH, CHANNELS = 4, 24, 6
REAL = np.arange(LENGTH) < np.array([[24], [17], [0], [24]])


def network(x):
    hidden = mt.layers.dense(x, "d_ff:10", "d_model", "experts", activation=mt.tanh, name="up")
    return mt.layers.dense(hidden, x.shape["d_model"], "d_ff", "experts", name="down")


def network_in_numpy(variables, expert, x):
    up, down = (
        {part: variables[f"{name}/{part}"][expert] for part in ("kernel", "bias")}
        for name in ("up", "down")
    )
    return np.tanh(x @ up["kernel"] + up["bias"]) @ down["kernel"] + down["bias"]


def layer(groups, **options):
    """The graph and its output. The input is a variable, so that it has a gradient."""
    with mt.Graph() as graph:
        x = mt.get_variable("x", f"batch:{BATCH},length:{LENGTH},d_model:{CHANNELS}")
        real = mt.constant(REAL, x.shape - "d_model")
        return graph, mt.layers.mixture_of_experts(x, groups, "length", real, **options)


def drawn(graph):
    """Variables under which most tokens want the first experts."""
    rng = np.random.default_rng(0)
    variables = {v.name: rng.normal(0, 0.5, v.shape.sizes) for v in graph.all_variables}
    variables["x"][..., 0] = 1
    variables["router"][0, :3] += 1.5
    return {name: np.float32(array) for name, array in variables.items()}


def token_by_token(variables, apply_expert, top_k=2, capacity_factor=None, normalize_gates=True):
    """The layer's output, and the share of the choices that are dropped."""
    x, router = variables["x"], variables["router"]
    experts = router.shape[1]
    capacity = math.ceil(capacity_factor * top_k * LENGTH / experts) if capacity_factor else LENGTH
    y, taken, dropped = np.zeros_like(x), np.zeros((BATCH, experts)), 0
    for row, place in np.argwhere(REAL):
        p = softmax(x[row, place] @ router)
        chosen = np.argsort(-p)[:top_k]
        for expert in chosen:
            taken[row, expert] += 1
            if taken[row, expert] > capacity:
                dropped += 1
                continue
            gate = p[expert] / (p[chosen].sum() if normalize_gates else 1)
            y[row, place] += gate * apply_expert(variables, expert, x[row, place])
    return y, dropped / taken.sum()


def kinds(graph):
    return {operation.kind for operation in graph.operations}


@pytest.mark.parametrize(
    ("experts", "top_k", "capacity_factor", "normalize_gates"),
    [(16, 5, None, False), (16, 5, 1.0, True), (4, 1, None, True), (3, 3, None, True)],
)
def test_it_is_a_loop_over_tokens(experts, top_k, capacity_factor, normalize_gates):
    options = {
        "top_k": top_k,
        "capacity_factor": capacity_factor,
        "normalize_gates": normalize_gates,
    }
    graph, y = layer([(experts, network)], balance_weight=1.0, **options)
    variables = drawn(graph)
    found, terms = mt.evaluate((y, terms_of(graph)), variables=variables)
    expected, dropped = token_by_token(variables, network_in_numpy, **options)
    assert_allclose(found, expected, atol=1e-5)
    assert scalars(terms)["dropped_tokens"] == pytest.approx(dropped)
    assert bool(dropped) == bool(capacity_factor) == ("grouped_product" not in kinds(graph))


@pytest.mark.slow
def test_a_small_group_that_most_tokens_want_drops_none():
    def scaling(values):
        return len(values), lambda x: mt.constant(values, {"experts": len(values)}) * x

    scales = np.arange(1.0, 9.0)
    graph, y = layer([scaling(scales[:1]), scaling(scales[1:])], capacity_factor=None)
    variables = drawn(graph)
    assert token_by_token(variables, lambda *_: 0, capacity_factor=1.25)[1] > 0.1
    expected, _ = token_by_token(variables, lambda _, expert, x: scales[expert] * x)
    for check_nans in (False, True):
        found = mt.evaluate(y, variables=variables, check_nans=check_nans)
        assert_allclose(found, expected, atol=1e-5)


def test_a_function_that_cannot_share_slots_drops_none_and_keeps_its_variables():
    def opaque(x):
        y = mt.layers.dense(x, "d_model:6", expert_dims="experts", use_bias=False)
        return mt.jax_operation(lambda array: array * np.arange(8.0)[:, None, None], [y], y.shape)

    graph, y = layer([(8, opaque)], capacity_factor=None)
    variables = drawn(graph)
    assert set(variables) == {"x", "router", "dense/kernel"}
    expected, _ = token_by_token(variables, lambda v, i, x: i * x @ v["dense/kernel"][i])
    assert_allclose(mt.evaluate(y, variables=variables), expected, atol=1e-5)


def test_an_adapter_is_part_of_the_grouped_products():
    with transforming([LoRA(rank=2, alpha=2, variables=["up", "down"])]):
        graph, y = layer([(8, network)], capacity_factor=None)
    assert sum(op.kind == "grouped_product" for op in graph.root.operations) == 6
    variables = drawn(graph)
    merged = variables | {
        f"{name}/kernel": variables[f"{name}/kernel"]
        + variables[f"{name}/lora_a"] @ variables[f"{name}/lora_b"]
        for name in ("up", "down")
    }
    expected, _ = token_by_token(merged, network_in_numpy)
    assert_allclose(mt.evaluate(y, variables=variables), expected, atol=1e-5)


@pytest.mark.parametrize("capacity_factor", [1.25, None])
def test_memory_and_arithmetic_are_linear_in_the_length(capacity_factor):
    def cost(length):
        with mt.Graph() as graph:
            x = mt.get_variable("x", f"batch:1,length:{length},d_model:{CHANNELS}")
            real = mt.ones(x.shape - "d_model", bool)
            y = mt.layers.mixture_of_experts(x, [(8, network)], "length", real, 2, capacity_factor)
        flops = training_flops(graph)
        lowering = mt.Lowering(graph)
        step = lowering.compile(with_gradients(graph, y)).lower(lowering.abstract_variables)
        return np.array([flops, step.compile().memory_analysis().temp_size_in_bytes])

    assert (cost(2560) <= 12 * cost(256)).all()


def test_more_choices_than_experts_are_refused():
    with pytest.raises(mt.UserError, match="top_k = 5 must be from 1 to the number of experts, 4"):
        layer([(4, network)], top_k=5)


def with_gradients(graph, y):
    with graph:
        return [y, *mt.gradients([mt.sin(y)], graph.all_variables)]


@functools.cache
def from_every_expert():
    """The output and the gradients, by JAX alone: all experts compute all tokens."""
    variables = drawn(layer([(8, network)])[0])

    def forward(v):
        p = jax.nn.softmax(v["x"] @ v["router"])
        p *= (p >= jax.numpy.sort(p)[..., -2:-1]) & REAL[..., None]
        gates = p / jax.numpy.maximum(p.sum(-1, keepdims=True), 1e-9)
        hidden = jax.numpy.einsum("bld,edf->blef", v["x"], v["up/kernel"]) + v["up/bias"]
        outputs = jax.numpy.einsum("blef,efd->bled", jax.numpy.tanh(hidden), v["down/kernel"])
        y = jax.numpy.einsum("ble,bled->bld", gates, outputs + v["down/bias"])
        return jax.numpy.sin(y).sum(), y

    gradients, y = jax.jit(jax.grad(forward, has_aux=True))(variables)
    return variables, [y, *(gradients[name] for name in variables)]


@pytest.mark.parametrize(
    ("mesh", "layout", "storage"),
    [
        ("a:2,b:2,c:2", "batch:a+b,expert_batch:a,experts:b,d_ff:c", "d_model:a"),
        slow("a:4", "batch:a,experts:a", ""),
        slow("a:8", "experts:a", ""),
        slow("a:2,b:2,c:2", "length:a,capacity:a,d_model:b,experts:c", ""),
        slow("a:2,b:2", "batch:a,expert_batch:b", ""),
    ],
)
def test_no_layout_drops_a_token_or_changes_a_gradient(mesh, layout, storage):
    graph, y = layer([(8, network)], capacity_factor=None)
    variables, expected = from_every_expert()
    devices = jax.devices()[: mt.Shape(mesh).size]
    lowering = mt.Lowering(graph, mt.Mesh(mesh, devices), layout, storage)
    compiled = lowering.compile(with_gradients(graph, y)).lower(variables).compile()
    for found, wanted in zip(compiled(variables), expected, strict=True):
        assert_allclose(found, wanted, atol=2e-5)
    if "batch:a" in layout and "experts" in layout:
        assert collectives(compiled, "all-to-all")


@pytest.mark.gpu
def test_a_gpu_gives_the_same_output_and_gradients():
    graph, y = layer([(8, network)], capacity_factor=None)
    variables, expected = from_every_expert()
    lowering = mt.Lowering(graph, mt.Mesh("", jax.devices("gpu")[:1]))
    with jax.default_matmul_precision("float32"):
        compiled = lowering.compile(with_gradients(graph, y)).lower(variables).compile()
    assert "grouped_outer_product" in compiled.as_text()
    for found, wanted in zip(compiled(variables), expected, strict=True):
        assert_allclose(found, wanted, atol=1e-4)
