"""Compares a run's settings with those that it saved, and with those of its first weights."""

import contextlib
import inspect
from collections.abc import Collection
from typing import Any

from etils import epath

from meshtrain.cli.settings.bindings import Bindings, Key, Macro, Reference, origin_of
from meshtrain.cli.settings.registry import configurable, our_selector
from meshtrain.language.errors import UserError, differences, refuse
from meshtrain.models.interface import architecture
from meshtrain.paths import real_path
from meshtrain.training.model.sources import checkpoint_in
from meshtrain.training.run.experiment import Experiment

# These change where and how fast a run goes, or what it keeps, and none of its results.
_CLASSES_WITHOUT_EFFECT = ("Parallelism", "Submesh", "Chip", "Retention")
_FIELDS_WITHOUT_EFFECT = {
    *("model_dir", "log_period", "eval_period", "checkpoint_period", "profile_steps"),
    *("wandb_project", "debug_nans", "restart_data", "max_skipped_steps", "eval_batch_size"),
    *("hardware", "chips", "price_per_chip_hour", "deadline_hours", "device_memory_bytes"),
    "allow_dropped_parts",
    # The length is compared with the step instead.
    *("train_steps", "train_epochs", "train_tokens", "total_steps"),
}
_FIRST_PATHS = ("pretrained", "initial_checkpoint_path", "vocabulary")


def changed_settings(saved: Bindings, now: Bindings, among: Collection[Key] | None) -> str:
    """A line for each setting that differs and bears on the results. Macros go by their names.

    Args:
        among: If it is given, only these keys count.
    """
    without_effect = set(map(our_selector, _CLASSES_WITHOUT_EFFECT))
    before, after = {}, {}
    for key in saved | now:
        if key.is_macro or key.selector in without_effect or key.name in _FIELDS_WITHOUT_EFFECT:
            continue
        name, old, new = origin_of(now, key), _value_of(saved, key), _value_of(now, key)
        if key.name in _FIRST_PATHS and (not old or not new or _has_moved(old, new)):
            continue
        if among is None or name in among:
            before[str(name)], after[str(name)] = old, new
    return differences(before, after)


def _has_moved(old: str, new: str) -> bool:
    """Whether two names can be one folder's. `Setup` has compared their last parts."""
    first, second = epath.Path(old), epath.Path(new)
    if not first.exists():
        return second.exists()
    return real_path(first) == real_path(second)


def _value_of(bindings: Bindings, key: Key) -> Any:
    """What a parameter is given, or else its default."""

    def expanded(value: Any) -> Any:
        if isinstance(value, Macro) and Key(value.name) in bindings:
            return expanded(bindings[Key(value.name)].value)
        if isinstance(value, dict):
            return {name: expanded(item) for name, item in value.items()}
        return list(map(expanded, value)) if isinstance(value, list | tuple) else value

    if key in bindings:
        return expanded(bindings[key].value)
    parameter = inspect.signature(configurable(key.selector)).parameters.get(key.name)
    has_default = parameter and parameter.default is not parameter.empty
    return expanded(parameter.default) if parameter and has_default else "unset"


def check_defaults_suit_the_checkpoint(bindings: Bindings, experiment: Experiment) -> None:
    """Refuses a shipped default that would give another run's weights another meaning.

    A value that the user has set is meant, as a new rotary base is for a longer context.
    """
    saved = {}
    with contextlib.suppress(UserError):  # A mode that reads the weights says what is wrong.
        saved = checkpoint_in(epath.Path(experiment.initial_checkpoint_path or "")).metadata[
            "model"
        ]
    now, faults = architecture(experiment.model, saved), []
    for path in saved.keys() & now.keys():
        owner, _, field = path.rpartition(".")
        if now.get(owner) in ("Transformer", "Embedding") and saved[path] != now[path]:
            key = origin_of(bindings, Key(field, our_selector(now[owner])))
            is_a_part = key in bindings and isinstance(bindings[key].value, Reference)
            if not is_a_part and not (key in bindings and bindings[key].from_user):
                faults.append(
                    f"INITIAL_CHECKPOINT_PATH was trained with {key} = {saved[path]}, and the "
                    f"default here is {now[path]}. Set it to the one that you mean."
                )
    refuse(sorted(faults))
