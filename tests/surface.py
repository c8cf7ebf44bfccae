"""Prints everything that users may rely on, a line each."""

import inspect
import pathlib
import re

import seqio

import meshtrain as mt
import meshtrain.cli.settings.config
import meshtrain_tasks
from meshtrain.cli import flags
from meshtrain.cli.settings import registry
from meshtrain.modes import MODES

ROOT = pathlib.Path(__file__).parents[1]
MODULES = mt, mt.layers, meshtrain.models, meshtrain.data
LOWERING = "compile function initialize sharding"
MEMBERS = {
    mt.Batch: "dim tokens training vocabulary",
    mt.Dimension: "name size",
    mt.Graph: "all_variables trainable_variables",
    mt.LayoutOptimizer: "evaluate_layout solve",
    mt.Lowering: LOWERING,
    mt.MemoryEstimator: "estimate",
    mt.Method: "added_features features frozen_models loss metrics prepare",
    mt.Model: "features logits loss metrics predict prompt_features score",
    mt.MultiMeshLowering: LOWERING,
    mt.Shape: "dims names size sizes",
    mt.Tensor: "dtype graph name shape",
}
UNCALLED = mt.Tensor, mt.UserError  # Users are given these, and do not make them.


def arguments(function):
    """Names and order, with any default that is a plain value."""
    if not callable(function) or function in UNCALLED:
        return ""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        is_plain = default is parameter.empty or re.fullmatch(r"[^<]{,40}", repr(default))
        plain = parameter.replace(annotation=parameter.empty, default=default if is_plain else ...)
        parameters += [plain] * (parameter.name not in ("self", "find_model", "trains"))
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def python_names():
    for module in MODULES:
        for name in sorted(module.__all__):
            yield f"{module.__name__}.{name}{arguments(getattr(module, name))}"
    yield f"meshtrain_tasks.example_task{arguments(meshtrain_tasks.example_task)}"
    with mt.Graph():
        examples = {mt.Batch: mt.Batch({}, 1, True, object()), mt.Tensor: mt.constant(0)}
    for kind, names in MEMBERS.items():
        for name in names.split():
            member = getattr(examples.get(kind, kind), name)
            yield f"meshtrain.{kind.__name__}.{name}{arguments(member)}"


def command_line():
    for action in flags.make_parser()._actions:
        yield from (f"flag {name}" for name in action.option_strings)
    yield "flag --flagfile"
    yield from (f"mode {name}" for name in MODES)


def gin_names():
    ours = [registry.configurable(name) for name in registry.selectors() if registry.is_ours(name)]
    yield from sorted(f"gin @{each.__name__}{arguments(each)}" for each in ours)
    files = sorted((ROOT / "gin").rglob("*.gin"))
    text = "".join(file.read_text() for file in files)
    yield from (f"macro {name}" for name in sorted(set(re.findall(r"%([A-Z][A-Z0-9_]+)", text))))
    yield from (f"file {file.relative_to(ROOT / 'gin')}" for file in files)
    tasks = [*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names(), "synthetic"]
    yield from (f"task {name}" for name in sorted(tasks))


if __name__ == "__main__":
    print(*python_names(), *command_line(), *gin_names(), sep="\n")
