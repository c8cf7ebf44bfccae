"""Chooses a pretrained model's `TASK_FEATURE_LENGTHS`, where the user has not."""

import argparse
import contextlib
import logging
import math
from collections.abc import Mapping

from etils import epath

from meshtrain.cli.settings.bindings import Binding, Key
from meshtrain.cli.settings.gin_reader import GinReader
from meshtrain.cli.settings.saved_config import saved_config_path
from meshtrain.language.errors import UserError
from meshtrain.models.text.text_model import TextModel
from meshtrain.training.run.experiment import Experiment
from meshtrain.training.run.setup import Setup
from meshtrain.training.storage.checkpoints import Checkpoints
from meshtrain.training.storage.run_folder import RunFolder

_LENGTHS, _REMAT = Key("TASK_FEATURE_LENGTHS"), Key("REMAT")
_LONGEST_ROW = 8192
_LONGEST_WITHOUT_REMAT = 256  # The shipped batch sizes are meant for short rows.

logger = logging.getLogger(__name__)


def bind_lengths(
    reader: GinReader,
    experiment: Experiment,
    flags: argparse.Namespace,
    for_the_data: Mapping[str, int] | None,
) -> bool:
    """Binds the lengths as far as they are known. Returns whether the data has yet to be measured.

    Rows for `--input_file` are as long as the model allows, since prediction shortens them.
    """
    bound, model = reader.bindings.get(_LENGTHS), experiment.model
    if not (experiment.pretrained and bound and isinstance(model, TextModel)) or bound.from_user:
        return False
    limit = model.transformer.max_positions - model.transformer.first_position
    if model.transformer.positions != "learned":  # Only a table of positions is a hard limit.
        limit = max(limit, *model.lengths.values())
    is_open = False
    if for_prompts := bool(flags.input_file):
        lengths = dict.fromkeys(model.lengths, limit)
    elif not flags.start_over and (saved := _lengths_of_the_run(experiment.model_dir)):
        lengths = saved
    else:
        lengths = {name: min(x, limit) for name, x in (for_the_data or model.lengths).items()}
        is_open = not for_the_data and bool(experiment.data.train_file or experiment.data.eval_file)
    if lengths == model.lengths:
        return is_open

    reader.bind(_LENGTHS, Binding(lengths, bound.where, from_user=False))
    remat = reader.bindings[_REMAT]
    is_long = not for_prompts and max(lengths.values()) > _LONGEST_WITHOUT_REMAT
    if is_long and remat.value == "none" and not remat.from_user:
        reader.bind(_REMAT, Binding("full", remat.where, from_user=False))
    if not (for_prompts or is_open):
        logger.info(
            "To suit the model and the data, TASK_FEATURE_LENGTHS is %s and REMAT is %r.",
            lengths,
            reader.bindings[_REMAT].value,
        )
    return is_open


def _lengths_of_the_run(model_dir: str) -> dict[str, int] | None:
    """Those of a run that has begun, which its place in the data depends on."""
    if not Checkpoints(RunFolder(epath.Path(model_dir)).checkpoints).steps:
        return None
    with contextlib.suppress(UserError, KeyError):  # Its config may be damaged.
        saved = GinReader()
        saved.read_file(saved_config_path(model_dir))
        return dict(saved.bindings[_LENGTHS].value)
    return None


def lengths_for_the_data(experiment: Experiment) -> dict[str, int]:
    """The shipped lengths, each doubled until the longest example fits."""
    model, longest = experiment.model, {}
    assert isinstance(model, TextModel)
    with contextlib.suppress(UserError):  # Any fault comes again, in a mode that reads the files.
        longest = Setup(experiment, "cpu", starts_over=True).corpus.longest_examples()
    if not longest.keys() & model.lengths.keys():  # A method's features have the targets' length.
        longest = {"targets": max(longest.values(), default=0)}
    lengths = {}
    for name, length in model.lengths.items():
        doublings = math.ceil(math.log2(max(longest.get(name, 0) / length, 1)))
        lengths[name] = min(length * 2**doublings, _LONGEST_ROW)
    return lengths
