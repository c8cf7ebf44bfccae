import itertools
import json
import pathlib

import numpy as np
import pytest
from numpy.testing import assert_allclose

import meshtrain as mt
from meshtrain.placement.learning import Controller, Learner
from meshtrain.placement.list_scheduler import list_schedule
from meshtrain.placement.simulator import Simulator
from meshtrain.placement.units import Edge, Units, units_of
from meshtrain.planning.cost.workload import Workload
from meshtrain.planning.hardware.machines import Hardware
from meshtrain.planning.search.planner import Planner
from tests.helpers import losses


def towers(widths, depth, devices, activation=None):
    """A simulator of towers of products that meet only in the loss."""
    with mt.Graph() as graph:
        x, tops = mt.placeholder("x", "batch:1024,d:1024"), []
        for width in widths:
            y = x
            for layer in range(depth):
                y = mt.layers.dense(y, {f"h{layer}": width}, use_bias=False, activation=activation)
            tops.append(mt.reduce_sum(y))
        loss = sum(tops[1:], tops[0])
    hardware, workload = Hardware.named(f"h100-{devices}"), Workload.of(graph, [loss], slots=2)
    units = units_of(workload, Planner(workload, hardware).trace("none"), hardware.chip)
    return Simulator(units, devices, 80e9, 5e10, dispatch_seconds=2e-5)


def learned(simulator, controller, seed, samples):
    learner = Learner(simulator, controller, list_schedule(simulator), seed)
    while learner.samples < samples:
        learner.step()
    return learner.outcome.seconds


def test_the_simulator_by_hand():
    seconds = np.array([[1, 2, 0], [4, 8, 1], [3, 6, 2], [1, 1, 0]], float)
    edges = [Edge(0, (1, 2), 10, True), Edge(1, (3,), 20, True), Edge(2, (3,), 30, True)]
    units = Units([[]] * 4, ["product"] * 4, edges, seconds, np.array([[5], [50], [60], [1]]))
    simulator = Simulator(units, 2, memory_bytes=100, bandwidth=10, dispatch_seconds=0)
    assert simulator([0, 0, 0, 0]) == (29, 116, False)
    # Units 0 and 1 are one segment, so unit 2 waits for both, and its gradient is waited for.
    assert simulator([0, 0, 1, 0]) == (5 + 1 + 3 + 3 + 1 + 1 + 3 + 6 + 1 + 10 + 2, 86, True)


def test_a_variable_is_in_the_unit_that_reads_it_and_towers_are_scheduled_apart():
    simulator = towers([8192, 8192], depth=3, devices=2)
    assert {"dense_1/kernel", "dense_1/einsum"} in map(set, simulator.units.operations)
    alone = simulator([0] * len(simulator.units)).seconds
    assert simulator(list_schedule(simulator)).seconds < 0.6 * alone


@pytest.mark.slow
def test_the_gradient_is_of_the_sample_that_was_drawn():
    controller = Controller(towers([64, 64], depth=2, devices=3))
    weights = controller.initialize(0)
    drawn = controller.draw(weights, {}, 5, 0)
    scored = controller.score(weights, {"groups": drawn.groups, "devices": drawn.devices})
    assert len(np.unique(drawn.log_probability)) == 16
    assert_allclose(scored.log_probability, drawn.log_probability, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("widths", "depth", "devices"), [([8192, 6144, 4096], 3, 2), ([8192, 6144, 6144], 2, 3)]
)
def test_the_controller_comes_near_the_optimum(widths, depth, devices):
    simulator = towers(widths, depth, devices)
    rest = itertools.product(range(devices), repeat=len(simulator.units) - 1)
    optimum = min(simulator([0, *others]).seconds for others in rest)
    controller = Controller(simulator)
    ratios = [learned(simulator, controller, seed, 800) / optimum for seed in range(5)]
    print(
        f"{devices ** len(simulator.units):,} placements; times the optimum:", np.round(ratios, 3)
    )
    assert sum(ratio <= 1.05 for ratio in ratios) >= 4


@pytest.mark.slow
def test_the_controller_is_never_worse_than_the_scheduler_and_is_sometimes_better():
    gains = []
    for widths, depth, devices in [([4096] * 4, 25, 4), ([4096] * 5, 20, 4)]:
        simulator = towers(widths, depth, devices, activation=mt.tanh)
        listed = simulator(list_schedule(simulator)).seconds
        found = learned(simulator, Controller(simulator), 0, 1600)
        print(f"{len(simulator.units)} units: learned {found:.4f} s, list scheduler {listed:.4f} s")
        gains.append(1 - found / listed)
    assert min(gains) >= 0
    assert max(gains) > 0.02


@pytest.mark.slow
def test_a_model_too_large_for_one_device_is_placed_and_trains_as_before(cli):
    toy = ["--gin_file=configs/toy.gin"]
    sizes = {"HIDDEN_SIZE": 256, "NUM_LAYERS": 5, "TRAIN_STEPS": 4, "LOG_PERIOD": 1}
    cli(*toy, "--mode=place", devices=3, **sizes, DEVICE_MEMORY_BYTES=3e6, PLACEMENT_SECONDS=1)
    result = json.loads(pathlib.Path("runs/toy/placement.json").read_text())
    assert result["measured_step_seconds"]["original"] is None
    assert result["estimated_peak_bytes"]["original"] > 4e6
    assert result["estimated_peak_bytes"][result["chosen"]] <= 3e6
    assert result["measured_step_seconds"][result["chosen"]] > 0

    placed = {"PLACEMENT": "runs/toy/placement.json", "devices": 3}
    assert "more meshes" in cli(*toy, **sizes, **placed).err
    cli(*toy, "--model_dir=one", **sizes)
    for split in ("train", "eval"):
        assert_allclose(losses("runs/toy", split), losses("one", split), atol=1e-6)
    other = [*toy, "--model_dir=other"]
    assert "another graph" in cli(*other, **placed, status=2).err
    # A file of format 2 has a hash of operations that are now built in another way.
    pathlib.Path("old.json").write_text(json.dumps(result | {"graph": "0123456789abcdef"}))
    old = {"PLACEMENT": "old.json", "devices": 3}
    assert "more meshes" in cli(*toy, "--model_dir=old", **sizes, **old).err
    assert "another graph" in cli(*other, **sizes | {"NUM_LAYERS": 6}, **old, status=2).err
    assert "needs the devices" in cli(*other, **sizes, **placed | {"devices": 1}, status=2).err
    assert "no effect" in cli(*other, **sizes, **placed, MESH_SHAPE="batch:3", status=2).err


@pytest.mark.slow
def test_a_placement_made_in_bfloat16_can_be_checked(cli):
    toy = "--gin_file=configs/toy.gin"
    settings = {"HIDDEN_SIZE": 256, "NUM_LAYERS": 3, "ACTIVATION_DTYPE": "bfloat16", "devices": 2}
    cli(toy, "--mode=place", **settings, DEVICE_MEMORY_BYTES=2e6, PLACEMENT_SECONDS=1)
    out = cli(toy, "--mode=check", **settings, PLACEMENT="runs/toy/placement.json").out
    assert "several meshes" in out
    assert "agree" in out
