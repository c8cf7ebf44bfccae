"""Which settings are left to the planner, and which of the planner's own settings it will read."""

from meshtrain.cli.settings.bindings import Binding, Key
from meshtrain.cli.settings.gin_reader import GinReader
from meshtrain.language.errors import UserError
from meshtrain.planning.hardware.machines import has_count
from meshtrain.planning.search.plans import Choices
from meshtrain.training.run.experiment import AUTO, Experiment, Parallelism


def leave_defaults_to_the_planner(reader: GinReader, mode: str) -> None:
    """If the mesh or the layout is `'auto'`, makes the plan's unset settings `'auto'` too.

    So does `--mode=tune`, or a `HARDWARE` with no count, unless the user has chosen a mesh.
    """
    keys = {field: Key(field.upper()) for field in vars(Choices())}
    bound = {field: reader.bindings[key] for field, key in keys.items() if key in reader.bindings}
    requests = [bound[x] for x in ("mesh_shape", "layout") if x in bound and bound[x].value == AUTO]
    # A run that was saved without 'auto' does not tell a default from the same value set by hand.
    # So the first time that it is asked for 'auto', a saved default counts as unset.
    is_first_request = not any(x.is_saved or AUTO in x.replaced for x in requests)

    def is_unset(field: str) -> bool:
        binding = bound[field]
        is_saved_default = binding.is_saved and binding.value == getattr(Parallelism, field)
        return not binding.from_user or (is_first_request and is_saved_default)

    meshes = (reader.bindings.get(Key(name)) for name in ("SUBMESHES", "MESH_DEVICES", "PLACEMENT"))
    has_no_mesh = "mesh_shape" in bound and is_unset("mesh_shape")
    has_no_mesh &= not any(binding and binding.value for binding in meshes)
    names = hardware.value if (hardware := reader.bindings.get(Key("HARDWARE"))) else None
    names = names.split(",") if isinstance(names, str) else names
    is_open = isinstance(names, list | tuple) and not all(has_count(str(x)) for x in names)
    if not (requests or ((mode == "tune" or is_open) and has_no_mesh)):
        return
    for field in filter(is_unset, bound):
        reader.bind(keys[field], Binding(AUTO, bound[field].where, from_user=False))


def check_planner_settings_are_read(reader: GinReader, experiment: Experiment, mode: str) -> None:
    """Refuses a setting that steers a search which this command does not make."""
    parallelism = experiment.parallelism
    free, an_auto = parallelism.free, "a setting such as MESH_SHAPE is 'auto'"
    is_planned = bool(free) or mode == "plan"
    needs = {
        "PLAN_OBJECTIVE": (bool(free), an_auto),
        "MAX_MESH_AXES": (
            {"mesh_shape", "layout"} <= set(free),
            "MESH_SHAPE is 'auto' and LAYOUT is unset",
        ),
        "MAX_PLAN_COMPILES": (
            is_planned and mode != "tune",
            f"{an_auto} in training, or in --mode=plan",
        ),
        "DEVICE_MEMORY_BYTES": (
            is_planned or mode in ("place", "tune"),
            f"{an_auto}, or in --mode=plan, place or tune",
        ),
        "PLACEMENT_SECONDS": (mode == "place", "the mode is place"),
        "TUNE_SECONDS": (mode == "tune", "the mode is tune"),
    }
    for name in experiment.planner_settings:
        binding = reader.bindings.get(Key(name))
        is_read, condition = needs.get(name, (True, ""))
        if binding and binding.from_user and not binding.is_saved and not is_read:
            raise UserError(
                f"{binding.where}: {name} has no effect. It is read only if {condition}."
            )
