"""Slices, nodes and memory, as `HARDWARE` names them and as the devices at hand report them."""

import dataclasses
import os
import types

import pytest

import meshtrain as mt
from meshtrain.planning.hardware.chips import CHIPS, chip_of
from meshtrain.planning.hardware.machines import Hardware
from meshtrain.training import hosts
from meshtrain.training.run.at_hand import hardware_at_hand
from meshtrain.training.run.solving import Solver
from tests.helpers import make_experiment

H100 = "NVIDIA H100 80GB HBM3"


def gpus(count, per_node):
    device = {"device_kind": H100, "platform": "gpu"}
    return [types.SimpleNamespace(**device, slice_index=i // per_node) for i in range(count)]


@pytest.mark.parametrize(
    ("name", "count", "islands", "canonical"),
    [
        ("v6e-64x4", 256, 4, "v6e-64x4"),
        ("a100-4x2", 8, 2, "a100-4x2"),
        ("v5p-16x3", 24, 3, "v5p-16x3"),
        ("H100-8x2", 16, 2, "h100-16"),
        ("v5p-24576", 12288, 2, "v5p-24576"),
    ],
)
def test_a_name_gives_the_slices_or_nodes(name, count, islands, canonical):
    hardware = Hardware.named(name)
    assert (hardware.count, hardware.islands, hardware.name) == (count, islands, canonical)


@pytest.mark.parametrize("name", ["h100-16x2", "v6e-64x0", "v5p-3x2", "h100-x2", "h100-8x"])
def test_a_machine_that_cannot_exist_is_refused(name):
    with pytest.raises(mt.UserError):
        Hardware.named(name)


def test_weights_are_gathered_more_slowly_between_nodes():
    experiment = make_experiment("configs/lm.gin", STORAGE_LAYOUT="d_model:batch", D_MODEL=2048)
    solver = Solver(experiment, Hardware.named("a100-8"), True)
    one, two = (solver.on(Hardware.named(x)).search().plans[0] for x in ("a100-8", "a100-4x2"))
    assert two.seconds["all-gather"] > 1.5 * one.seconds["all-gather"]


def test_a_users_gpu_gets_the_share_of_memory_that_ours_do():
    chip = mt.Chip("mine", "", 1e14, 48e9, 1e12, 1e10)
    assert Hardware.named("mine-2", [chip]).memory_bytes == 0.9 * 48e9
    assert Hardware(dataclasses.replace(chip, platform="tpu"), 2).memory_bytes == 48e9


def test_each_gpu_is_known_by_the_name_that_its_driver_gives():
    for chip in (chip for chip in CHIPS if chip.platform == "gpu"):
        assert chip_of(types.SimpleNamespace(device_kind=chip.device_kind)) is chip


def test_the_devices_at_hand_tell_their_nodes():
    assert hardware_at_hand(gpus(8, 4), make_experiment("configs/toy.gin")).name == "h100-4x2"


@pytest.mark.parametrize(
    "slurm",
    [
        {"MEM_PER_NODE": 64},
        {"MEM_PER_GPU": 16, "GPUS_ON_NODE": 4},
        {"MEM_PER_CPU": 2, "CPUS_ON_NODE": 32},
        {"MEM_PER_NODE": 0},
    ],
)
def test_a_nodes_tasks_share_the_jobs_memory(monkeypatch, slurm):
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setattr(hosts, "gather", lambda value: [value] * 4)
    monkeypatch.setattr("jax.local_device_count", lambda: 1)
    hardware = hardware_at_hand(gpus(4, 4), make_experiment("configs/toy.gin"))
    whole = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert 4 * hardware.chip.host_memory_bytes == (2**26 if all(slurm.values()) else whole)


def test_a_save_needs_room_on_the_host():
    solver = Solver(make_experiment("configs/toy.gin"), Hardware.named("h100-1"), True)
    (plan,) = solver.search().plans
    state = plan.peak_bytes_by_kind["variables"] + plan.peak_bytes_by_kind["slots"]
    assert plan.estimated_host_bytes == state
    small = dataclasses.replace(solver.planner.hardware.chip, host_memory_bytes=state - 1)
    assert not solver.on(Hardware(small, 1)).search().plans[0].fits
