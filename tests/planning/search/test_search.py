import dataclasses
import doctest
import itertools
import math

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

import meshtrain as mt
from meshtrain.lowering.remat import REMAT_POLICIES
from meshtrain.lowering.sharding.checks import split_faults
from meshtrain.lowering.sharding.layout import Layout
from meshtrain.planning.cost.workload import Workload
from meshtrain.planning.hardware.machines import Hardware
from meshtrain.planning.search.planner import Planner
from meshtrain.planning.search.plans import Choices
from meshtrain.planning.search.space import Axis, Candidate, Space
from meshtrain.training.run.solving import Solver
from tests.helpers import make_experiment, slow

V5E = Hardware.named("v5e-1").chip
LLAMA = ["configs/lm.gin", "models/lm/llama2_7b.gin"]
LONG = {"TASK_FEATURE_LENGTHS": {"targets": 2048}}


def perceptron(sizes, batch):
    with mt.Graph() as graph:
        x = mt.placeholder("x", {"batch": batch, "d0": sizes[0]})
        for index, size in enumerate(sizes[1:], 1):
            x = mt.layers.dense(x, {f"d{index}": size}, activation=mt.tanh)
        return graph, mt.reduce_mean(mt.square(x))


def every_plan(graph, devices):
    """Every legal mesh of two axes and layout of it, found with the lowering's own checks."""
    names = sorted({name for x in graph.tensors for name in x.shape.names})
    for x in (n for n in range(1, math.isqrt(devices) + 1) if devices % n == 0):
        mesh = mt.Shape({"x": x, "y": devices // x})
        options = ["", "y", "x", "x+y"] if x > 1 else ["", "y"]
        for axes in itertools.product(options, repeat=len(names)):
            rules = mt.LayoutRules({name: on for name, on in zip(names, axes, strict=True) if on})
            uses_all = all(axis.size == 1 or axis.name in "".join(axes) for axis in mesh)
            if uses_all and not any(split_faults(graph, Layout(mesh, rules, mt.LayoutRules()))):
                yield Choices(mesh, rules, "", "none", 1)


@hypothesis.settings(max_examples=8)
@hypothesis.given(st.integers(0, 1000), st.sampled_from([6, 12, 24, 8]))
def test_the_search_finds_the_optimum_of_brute_force(seed, devices):
    rng = np.random.default_rng(seed)
    sizes = rng.choice([6, 96, 1000, 3072, 49152], 3).tolist()
    graph, loss = perceptron(sizes, batch=int(rng.choice([24, 384, 24576])))
    planner = Planner(Workload.of(graph, [loss], slots=2), Hardware(V5E, devices))
    every = [planner.estimate(choices) for choices in every_plan(graph, devices)]
    fixed = Choices(None, None, "", "none", 1)
    least = min(plan.estimated_peak_bytes for plan in every)
    assert planner.search(fixed, "memory", 2)[0].estimated_peak_bytes == pytest.approx(
        least, rel=1e-3
    )

    # With little memory, the fastest plan of all may not fit.
    limit = float(np.median([plan.estimated_peak_bytes for plan in every])) + 1e3
    tight = planner.on(Hardware(dataclasses.replace(V5E, memory_bytes=limit), devices))
    fastest = min(p.estimated_step_seconds for p in every if p.estimated_peak_bytes <= limit)
    assert tight.search(fixed, "time", 2)[0].estimated_step_seconds == pytest.approx(
        fastest, rel=1e-3
    )


def test_memory_and_time_by_hand():
    with mt.Graph() as graph:
        x = mt.placeholder("x", "batch:4096,inputs:2048")
        y = mt.einsum([x, mt.get_variable("w", "inputs:2048,outputs:8192")])
    chip = dataclasses.replace(V5E, network="switch", hop_seconds=0, kernel_seconds=0, efficiency=1)
    estimator = mt.MemoryEstimator(graph, "a:4", [y], hardware=chip)
    plan = estimator.estimate("inputs:a")
    assert plan.estimated_peak_bytes == 4 * (4096 * 512 + 512 * 8192 + 4096 * 8192)
    assert plan.seconds == pytest.approx(
        {
            "compute": max(
                2 * 4096 * 512 * 8192 / chip.flops, plan.estimated_peak_bytes / chip.memory_rate
            ),
            "all-reduce": 2 * 3 / 4 * (4 * 4096 * 8192) / chip.link_bandwidth,
        }
    )
    with pytest.raises(mt.UserError, match="two dimensions"):
        estimator.estimate("inputs:a,batch:a")


@pytest.mark.parametrize(
    ("dimension", "megabytes", "microseconds"),
    [("batch", 38, 76), ("inputs", 26, 292), ("outputs", 20, 50)],
)
def test_the_worked_example_of_the_cost_model(dimension, megabytes, microseconds):
    with mt.Graph() as graph:
        x = mt.placeholder("x", "batch:1000,inputs:2000")
        y = mt.einsum([x, mt.get_variable("w", "inputs:2000,outputs:4000")])
    rates = {"flops": 8e13, "memory_bandwidth": 5e11, "link_bandwidth": 1e11, "efficiency": 1}
    chip = mt.Chip("example", "", memory_bytes=1e9, hop_seconds=0, kernel_seconds=0, **rates)
    plan = mt.MemoryEstimator(graph, "all:4", [y], hardware=chip).estimate(f"{dimension}:all")
    assert plan.estimated_peak_bytes == megabytes * 10**6
    assert plan.estimated_step_seconds == pytest.approx(microseconds * 1e-6)


def test_the_worked_example_of_the_space():
    with mt.Graph() as graph:
        x = mt.placeholder("x", "batch:64,io:16")
        loss = mt.reduce_mean(mt.layers.dense_relu_dense(x, mt.Dimension("hidden", 256)))
    space = Space(Workload.of(graph, [loss]), 4, Choices(), max_axes=2)
    assert space.bits.bit_of == {"hidden": 1, "batch": 2, "io": 4}
    assert {space.choices(seed).mesh_shape for seed in space.seeds()} == {
        *("hidden:4", "batch:4", "io:4"),
        *("batch:2,hidden:2", "hidden:2,io:2", "batch:2,io:2"),
    }
    candidate = Candidate((Axis(2, dims=2), Axis(2, dims=1)), "none", 1)
    mesh, rules = "batch:2,hidden:2", "hidden:hidden,batch:batch"
    assert space.choices(candidate) == Choices(mesh, rules, "", "none", 1)
    assert set(map(space.choices, space.neighbours(candidate))) >= {
        Choices(mesh, rules, "", "none", 2),
        Choices("batch:2,io:2", "batch:batch,io:io", "", "none", 1),
        Choices(mesh, rules, "io:batch", "none", 1),
        Choices("batch:4", "batch:batch", "", "none", 1),
    }


@pytest.mark.parametrize("name", mt.planning.__all__)
def test_the_examples_in_docstrings(name):
    """A method's example goes on from its class's."""
    public = getattr(mt, name)
    methods = [method for key, method in vars(public).items() if callable(method) and key[0] != "_"]
    text = "\n".join(documented.__doc__ for documented in (public, *methods))
    examples = doctest.DocTestParser().get_doctest(text, {"mt": mt}, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted
    assert not failed


def test_the_list_schedule_frees_memory_first():
    with mt.Graph() as graph:
        x = mt.placeholder("x", "a:8")
        wide = [mt.layers.dense(x, "b:1000", use_bias=False, name="shared") for _ in range(10)]
        total = sum(mt.reduce_sum(y, output_shape=[]) for y in wide)
        output = mt.cast(total, "int32")
    in_order, listed = (
        mt.MemoryEstimator(graph, "", [output], hardware=V5E, schedule=name).estimate()
        for name in ("creation", "list")
    )
    assert in_order.estimated_peak_bytes - listed.estimated_peak_bytes == pytest.approx(
        9 * 4000, abs=50
    )


def test_a_graph_of_fused_operations_alone_gets_a_layout():
    with mt.Graph() as graph:
        y = mt.placeholder("x", "a:8") + 1
    assert str(mt.layout(graph, "x:2", [y], hardware="v5e-2")) == "a:x"


def test_the_library_calls():
    graph, loss = perceptron([64, 64, 64], batch=98304)
    assert str(mt.layout(graph, "all:4", [loss], hardware="v5e-4")) == "batch:all"
    graph, loss = perceptron([8, 98304, 8], batch=8)
    rules, mesh_shape = mt.layout_and_mesh_shape(graph, 6, [loss], 2, hardware=V5E)
    assert (str(rules), mesh_shape) == ("d1:d1", mt.Shape("d1:6"))
    optimizer = mt.LayoutOptimizer(mt.MemoryEstimator(graph, "x:2", [loss], hardware=V5E), "memory")
    assert optimizer.evaluate_layout(optimizer.solve()) < optimizer.evaluate_layout("batch:x")
    with pytest.raises(mt.UserError, match="no layout divides"):
        mt.layout_and_mesh_shape(graph, 7, [loss], hardware=V5E)
    with pytest.raises(mt.UserError, match="65,536"):
        mt.layout_and_mesh_shape(graph, 10**18, [loss], hardware=V5E)


def plans(hardware, *files, **settings):
    return (
        Solver(make_experiment(*files, **settings), Hardware.named(hardware), True).search().plans
    )


@pytest.mark.parametrize(
    ("config", "settings", "split"),
    [
        ("wide_deep", {"VOCAB_SIZE": 3 * 10**7, "BATCH_SIZE": 4096}, {"vocab", "embedding"}),
        slow("resnet", {"IMAGE_SHAPE": [8192, 8192, 3], "BATCH_SIZE": 1}, {"rows", "cols"}),
        ("mnist", {"HIDDEN_SIZE": 64, "BATCH_SIZE": 65536}, {"batch"}),
    ],
)
def test_it_splits_what_is_large(config, settings, split):
    best = plans("v5e-16", f"configs/{config}.gin", MESH_SHAPE="auto", **settings)[0]
    layout = Layout(mt.Shape(best.mesh_shape), mt.LayoutRules(best.layout), mt.LayoutRules())
    assert best.fits
    assert math.prod(map(layout.ways_of, split)) == 16


@pytest.mark.slow
def test_what_the_user_has_set_stays():
    small = {"BATCH_SIZE": 64, "NUM_LAYERS": 4}
    found = plans(
        "v5e-8", "configs/lm.gin", **small, MESH_SHAPE="a:2,b:-1", LAYOUT="auto", REMAT="qkv"
    )
    assert {(plan.mesh_shape, plan.remat) for plan in found} == {("a:2,b:4", "qkv")}
    found = plans("v5e-8", "configs/lm.gin", **small, MESH_SHAPE="auto", LAYOUT="batch:x,d_ff:y")
    assert {plan.layout for plan in found} == {"batch:x,d_ff:y"}
    assert len({plan.remat for plan in found}) > 1
    small |= {"MESH_SHAPE": "auto", "LAYOUT": "batch:x,d_ff:y", "REMAT": "none"}
    assert len({plan.mesh_shape for plan in plans("v5e-8", "configs/lm.gin", **small)}) > 1


@pytest.mark.slow
def test_slow_links_between_nodes_carry_the_least():
    best = plans("h100-64", *LLAMA, **LONG, BATCH_SIZE=8, MESH_SHAPE="auto")[0]
    layout = Layout(mt.Shape(best.mesh_shape), mt.LayoutRules(best.layout), mt.LayoutRules())
    assert best.fits
    assert layout.ways_of("heads") <= 8


def test_the_less_is_kept_the_more_is_computed():
    settings = LONG | {"BATCH_SIZE": 64, "STORAGE_LAYOUT": "d_model:batch"}
    every = [plans("v5p-128", *LLAMA, **settings, REMAT=name)[0] for name in REMAT_POLICIES]
    assert np.all(np.diff([plan.seconds["compute"] for plan in every]) > 0)
    assert np.all(np.diff([plan.estimated_peak_bytes for plan in every]) < 0)
