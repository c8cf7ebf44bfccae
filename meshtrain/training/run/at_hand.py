"""Describes for the planner the devices that this command runs on."""

import dataclasses
import logging
import math
import os
import socket
from collections.abc import Sequence
from typing import Any

import jax

from meshtrain.lowering.sharding.mesh import island_count
from meshtrain.planning.hardware.cache import keep_measurements, read_measurements
from meshtrain.planning.hardware.chips import Chip, chip_of
from meshtrain.planning.hardware.machines import Hardware
from meshtrain.planning.hardware.measuring import measure
from meshtrain.training import hosts
from meshtrain.training.run.experiment import Experiment

logger = logging.getLogger(__name__)


def hardware_at_hand(devices: Sequence[Any], experiment: Experiment) -> Hardware:
    """By published figures if there are any, and else by measurement.

    Every host takes the first host's figures, so that all make the same plan.
    """
    if chip := chip_of(devices[0], experiment.chips):
        platform, host_bytes = devices[0].platform, _host_memory_of_a_device()
        chip = dataclasses.replace(chip, platform=platform, host_memory_bytes=host_bytes)
        stats = jax.local_devices()[0].memory_stats() or {}
        limit = min(Hardware(chip, 1).memory_bytes, stats.get("bytes_limit", math.inf))
    else:
        chip = _measured_chip(devices)
        limit = chip.memory_bytes
    fields, limit = hosts.gather([vars(chip), experiment.device_memory_bytes or limit])[0]
    return Hardware(Chip(**fields), len(devices), len(devices) // island_count(devices), limit)


def _host_memory_of_a_device() -> float:
    """The least on any node. A node's processes share its memory, or what Slurm gave the job."""
    node_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    processes = hosts.gather(
        [socket.gethostname(), jax.local_device_count(), min(node_bytes, _slurms_bytes())]
    )
    return min(
        byte_count / sum(devices for other, devices, _ in processes if other == node)
        for node, _, byte_count in processes
    )


def _slurms_bytes() -> float:
    """The job's memory on this node. Slurm gives it in MiB, and 0 means all."""

    def number(name: str) -> int:
        return int(os.environ.get(f"SLURM_{name}", 0))

    mebibytes = (
        number("MEM_PER_NODE")
        or number("MEM_PER_GPU") * number("GPUS_ON_NODE")
        or number("MEM_PER_CPU") * number("CPUS_ON_NODE")
    )
    return mebibytes * 2**20 or math.inf


def _measured_chip(devices: Sequence[Any]) -> Chip:
    """Measures the devices, or reads what was measured before.

    The figures are kept in the compilation cache, so that the same command makes the same plan.
    """
    name = f"{devices[0].device_kind}-{len(devices)}-{jax.process_count()}"
    # Measuring takes all hosts, so the first host's file decides for all whether to measure.
    if kept := hosts.gather(read_measurements(name))[0]:
        return Chip(**kept)
    logger.info("There are no figures for %s, so it is measured.", devices[0].device_kind)
    chip = measure(devices)
    keep_measurements(name, vars(chip))
    return chip
