"""Writes a model as a folder that transformers loads."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import safetensors.numpy
from etils import epath

from meshtrain.data.text.vocabulary import Vocabulary
from meshtrain.language.errors import UserError, abridge
from meshtrain.language.graph import Variable
from meshtrain.models import Model
from meshtrain.pretrained import naming
from meshtrain.pretrained.matching import matching_family
from meshtrain.pretrained.reading import INDEX_FILE, WEIGHTS_FILE
from meshtrain.pretrained.tokenizer_export import tokenizer_files

MAX_FILE_BYTES = 4 * 10**9


def write_checkpoint(
    folder: epath.Path,
    model: Model,
    variables: Sequence[Variable],
    values: Mapping[str, Any],
    vocabulary: Vocabulary,
    vocab_size: int,
) -> str:
    """Writes the weights, the tokenizer and the config. Returns the name of their class for it.

    A model that would lose a setting or a variable is refused before anything is written.
    """
    family, family_config = matching_family(model, vocab_size)
    slices = naming.tensor_slices(family, variables)
    if unmatched := [variable.name for variable in variables if variable.name not in slices]:
        raise UserError(
            f"transformers has no class for this model. The nearest is {family.model_type}, "
            f"which has no tensor for {abridge(unmatched)}."
        )
    tokenizer = tokenizer_files(vocabulary, family.model_type)

    architecture = family.architectures[type(model).__name__]
    ids = vocabulary.token_ids
    config = {
        "architectures": [architecture],
        "dtype": str(variables[0].dtype.master),
        "bos_token_id": ids.bos,
        "eos_token_id": list(ids.stops) if ids.other_stops else ids.eos,
        **family_config,
    }
    if labels := getattr(model, "labels", None):
        config["id2label"] = {index: str(label) for index, label in enumerate(labels)}
        config["label2id"] = {str(label): index for index, label in enumerate(labels)}

    folder.mkdir(parents=True, exist_ok=True)
    _write_weights(folder, _their_tensors(variables, slices, values, vocab_size))
    # The config goes last, so that a folder cut short cannot be loaded.
    files = tokenizer | {"config.json": json.dumps(config, indent=2).encode()}
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return architecture


def _their_tensors(
    variables: Sequence[Variable],
    slices: Mapping[str, Sequence[naming.TensorSlice]],
    values: Mapping[str, Any],
    vocab_size: int,
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each tensor with its name. Only about one variable is on the host at a time."""
    # For each fused tensor, the parts that wait for the rest.
    waiting: dict[str, dict[int, np.ndarray]] = {}
    for variable in variables:
        stack = np.asarray(values[variable.name], variable.dtype.master)
        layers = stack.reshape(-1, *variable.layer_shape.sizes)  # [layers, *layer_shape]
        for target, layer in zip(slices[variable.name], layers, strict=True):
            parts = waiting.setdefault(target.tensor, {})
            parts[target.part] = naming.to_theirs(layer, variable, vocab_size)
            if len(parts) == target.part_count:
                tensor = np.concatenate([parts.pop(n) for n in range(target.part_count)], axis=-1)
                if target.transposed:
                    tensor = tensor.T
                yield target.tensor, np.ascontiguousarray(tensor)


def _write_weights(folder: epath.Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    """Writes one file if the tensors fit in one, and otherwise numbered files and their index."""
    file_of: dict[str, str] = {}  # For each tensor that has been written.
    pending: dict[str, np.ndarray] = {}
    total_bytes = 0

    def write_pending(file: str) -> None:
        (folder / file).write_bytes(safetensors.numpy.save(pending, {"format": "pt"}))
        file_of.update(dict.fromkeys(pending, file))
        pending.clear()

    def next_numbered_file() -> str:
        number = len(set(file_of.values())) + 1
        return f"model-{number:05}.safetensors"

    for name, tensor in tensors:
        pending_bytes = sum(x.nbytes for x in pending.values())
        if pending and pending_bytes + tensor.nbytes > MAX_FILE_BYTES:
            write_pending(next_numbered_file())
        pending[name] = tensor
        total_bytes += tensor.nbytes

    if not file_of:
        write_pending(WEIGHTS_FILE)
        return
    write_pending(next_numbered_file())
    index = {"metadata": {"total_size": total_bytes}, "weight_map": file_of}
    (folder / INDEX_FILE).write_text(json.dumps(index, indent=2))
