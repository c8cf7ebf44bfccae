"""A run in words: the summary at its start, and `model-info.txt`."""

import math
import shlex
from collections.abc import Iterator, Sequence

import jax
from rich import filesize

from meshtrain.data.dataset import SourceSize
from meshtrain.lowering import Lowering
from meshtrain.lowering.kernels.experts.kernels import EXPERT_KERNELS
from meshtrain.lowering.offload import OFFLOADS, device_bytes, is_on_host, shard_bytes
from meshtrain.lowering.sharding.checks import dimension_names
from meshtrain.training.model.loaded import LoadedModel
from meshtrain.training.run.run import Run


def summary(run: Run, rows_to_read: Sequence[int]) -> str:
    """The devices, the layout, the kernels, the sizes and the data, a line each.

    Args:
        rows_to_read: How many rows of each source the run will have read by its end.
    """
    lowering = run.lowering
    devices = f"{len(run.devices)} x {run.devices[0].device_kind}"
    if jax.process_count() > 1:
        devices += f", on {jax.process_count()} hosts"
    batch = f"{run.experiment.batch_size} rows in {run.dtype.activation}"
    if run.experiment.matmul_dtype:
        batch += f" with products in {run.experiment.matmul_dtype}"
    if run.microbatches > 1:
        batch += f", as {run.microbatches} microbatches"
    events = shlex.quote(str(run.folder.tensorboard))
    lines = {
        "devices": devices,
        "mesh": str(lowering.mesh.shape),
        "layout": str(lowering.layout.rules),
        "storage": str(lowering.layout.storage_rules),
        "offload": _describe_offload(run),
        "more meshes": "; ".join(_describe_mesh(part) for part in lowering.parts[1:]),
        "solved": run.solution,
        "attention": ", ".join(sorted(lowering.attention_kernels)),
        "experts": ", ".join(sorted(lowering.kernels_of(EXPERT_KERNELS))),
        "parameters": _describe_parameters(run.loaded),
        **{role: _describe_frozen(x) for role, x in run.frozen.items()},
        "frozen in": run.experiment.frozen_dtype,
        "batch": batch,
        "steps": f"{run.train_steps:,}",
        "data": f"\n{'':<12}".join(_describe_sources(run.corpus.dataset.sizes(), rows_to_read)),
        "run folder": str(run.folder.path),
        "charts": f"pip install tensorboard && tensorboard --logdir {events}",
    }
    return "\n".join(f"{label:<11} {text}" for label, text in lines.items() if text)


def model_info(run: Run) -> str:
    """Each variable's named shape, split and bytes; all dimension names; the totals."""
    graph = run.lowering.graph
    table = [("variable", "shape", "split", "bytes", "bytes a device")]
    total_bytes = share_bytes = 0
    for variable in graph.all_variables:
        layout = run.lowering.part_of(variable.value).layout
        split = {name: axes for name, axes in layout.storage_split(variable).items() if axes}
        size = variable.shape.size * variable.dtype.slice.itemsize
        share = size // math.prod(layout.ways(axes) for axes in split.values())
        total_bytes += size
        share_bytes += share
        rules = ",".join(f"{name}:{'+'.join(axes)}" for name, axes in split.items()) or "whole"
        table.append((variable.name, str(variable.shape), rules, f"{size:,}", f"{share:,}"))

    slots = run.train_step.abstract_state.slots.values()
    slot_bytes = device_bytes(list(slots))
    size_of = filesize.decimal
    totals = [
        f"dimensions: {', '.join(sorted(dimension_names(graph)))}",
        f"parameters: {_parameter_count(run.loaded):,}",
        f"variables: {size_of(total_bytes)} in all, {size_of(share_bytes)} a device",
        f"optimizer slots: {size_of(slot_bytes)} a device",
    ]
    if host_bytes := sum(shard_bytes(x) for x in slots if is_on_host(x)):
        totals[-1] += f", and {size_of(host_bytes)} in host memory for each"
    return "\n".join([*_aligned(table), "", *totals, ""])


def _describe_sources(sizes: Sequence[SourceSize], rows_to_read: Sequence[int]) -> Iterator[str]:
    """Each source's size, its share of a mixture, and how many times the run goes through it."""
    passes = [rows / size.rows for size, rows in zip(sizes, rows_to_read, strict=False)]
    amounts = [
        count * (size.tokens or size.rows) for size, count in zip(sizes, passes, strict=True)
    ]
    for size, count, amount in zip(sizes, passes, amounts, strict=True):
        facts = [f"{size.examples:,} examples"]
        if size.tokens:
            facts.append(f"{size.tokens:,} tokens")
        if len(sizes) > 1:
            unit = "tokens" if size.tokens else "rows"
            facts.append(f"{amount / sum(amounts):.1%} of the {unit} trained on")
        facts.append(f"{count:,.2f} passes")
        yield f"{size.name}: {', '.join(facts)}"


def _describe_offload(run: Run) -> str:
    offloaded = " and ".join(OFFLOADS[run.experiment.parallelism.offload])
    if offloaded and run.experiment.debug_nans:
        return "off, for DEBUG_NANS"
    if offloaded and run.lowering.mesh.platform == "cpu":
        return f"{offloaded} (a rehearsal: a CPU's memory is the host's, so none is saved)"
    return offloaded


def _describe_mesh(part: Lowering) -> str:
    devices = [device.id for device in part.mesh.devices]
    if len(devices) == 1:
        return f"device {devices[0]}"
    return f"{part.mesh.shape} {part.layout.rules} on {devices}"


def _describe_parameters(model: LoadedModel) -> str:
    count = _parameter_count(model)
    if frozen := sum(x.shape.size for x in model.variables.values() if x.is_frozen):
        return f"{count:,}, of which {count - frozen:,} are trained"
    return f"{count:,}"


def _describe_frozen(model: LoadedModel) -> str:
    count = _parameter_count(model)
    return f"{count:,} parameters, frozen" if count else "the model without its adapters"


def _parameter_count(model: LoadedModel) -> int:
    return sum(variable.shape.size for variable in model.variables.values())


def _aligned(table: list[tuple[str, str, str, str, str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
