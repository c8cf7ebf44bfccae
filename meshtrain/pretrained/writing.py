"""Writes a model as a folder that transformers loads."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import safetensors.numpy
from etils import epath

from meshtrain.data.text.vocabulary import Vocabulary
from meshtrain.language.errors import UserError
from meshtrain.language.variables import Variable
from meshtrain.models import Embedding, Model
from meshtrain.models.text.text_model import TextModel
from meshtrain.pretrained import naming
from meshtrain.pretrained.families import FAMILIES
from meshtrain.pretrained.family import Config, Family, Settings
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
    """Returns the name of the class that transformers will load it as."""
    family, config = _match(model, vocab_size)
    architecture = family.architectures[type(model).__name__]
    ids = vocabulary.token_ids
    files = tokenizer_files(vocabulary, family.model_type)
    config = {
        "architectures": [architecture],
        "dtype": str(variables[0].dtype.master),
        "bos_token_id": ids.bos,
        "eos_token_id": list(ids.stops) if ids.other_stops else ids.eos,
        **config,
    }
    if labels := getattr(model, "labels", None):
        config["id2label"] = {index: str(label) for index, label in enumerate(labels)}
        config["label2id"] = {str(label): index for index, label in enumerate(labels)}
    folder.mkdir(parents=True, exist_ok=True)
    _write_weights(folder, _tensors(family, variables, values, vocab_size))
    # The config goes last, so that a folder cut short cannot be loaded.
    for name, content in (files | {"config.json": json.dumps(config, indent=2).encode()}).items():
        (folder / name).write_bytes(content)
    return architecture


def _match(model: Model, vocab_size: int) -> tuple[Family, Config]:
    """The family whose config reads back as the very settings that it was written from."""
    families = [f for f in FAMILIES.values() if type(model).__name__ in f.architectures]
    if not families or not isinstance(model, TextModel) or type(model.embedding) is not Embedding:
        raise UserError(
            "export writes a shipped Transformer model with the plain Embedding head, "
            "and transformers has no class for this one"
        )
    settings, misses = _settings(model, model.embedding, vocab_size), []
    for family in families:
        config = family.config(settings)
        read_back = family.settings({**config, "has_output_table": not settings["tied"]})
        miss = [
            f"{k} = {v!r}, not {settings[k]!r}" for k, v in read_back.items() if settings[k] != v
        ]
        if not miss:
            return family, config
        misses.append((len(miss), f"{family.model_type} needs {'; '.join(miss)}"))
    raise UserError(f"transformers has no class for this model. The nearest is {min(misses)[1]}.")


def _settings(model: TextModel, embedding: Embedding, vocab_size: int) -> Settings:
    transformer = model.transformer
    parts = (transformer, embedding)
    return {f.name: getattr(part, f.name) for part in parts for f in dataclasses.fields(part)} | {
        "vocab_size": vocab_size,
        "d_kv": transformer.head_dim.size,
        "num_kv_heads": transformer.kv_heads.size,
        "attention_windows": list(transformer.attention_windows),
        "num_decoder_layers": getattr(model, "decoder", transformer).num_layers,
    }


def _tensors(
    family: Family, variables: Sequence[Variable], values: Mapping[str, Any], vocab_size: int
) -> Iterator[tuple[str, np.ndarray]]:
    """Their tensors, with only about one variable on the host at a time."""
    places = naming.places(family, variables)
    parts: dict[str, dict[int, np.ndarray]] = {}
    for variable in variables:
        stack = np.asarray(values[variable.name], variable.dtype.master)
        layers = stack.reshape(-1, *variable.layer_shape.sizes)
        for place, layer in zip(places[variable.name], layers, strict=True):
            found = parts.setdefault(place.tensor, {})
            found[place.part] = naming.to_theirs(layer, variable, vocab_size)
            if len(found) == place.parts:
                whole = np.concatenate([found.pop(part) for part in range(place.parts)], -1)
                yield place.tensor, np.ascontiguousarray(whole.T if place.transposed else whole)


def _write_weights(folder: epath.Path, tensors: Iterator[tuple[str, np.ndarray]]) -> None:
    weight_map: dict[str, str] = {}
    held: dict[str, np.ndarray] = {}
    total = 0

    def flush(name: str) -> None:
        (folder / name).write_bytes(safetensors.numpy.save(held, {"format": "pt"}))
        weight_map.update(dict.fromkeys(held, name))
        held.clear()

    def next_name() -> str:
        return f"model-{len(set(weight_map.values())) + 1:05}.safetensors"

    for name, tensor in tensors:
        if held and tensor.nbytes + sum(x.nbytes for x in held.values()) > MAX_FILE_BYTES:
            flush(next_name())
        held[name], total = tensor, total + tensor.nbytes
    if not weight_map:
        flush(WEIGHTS_FILE)
        return
    flush(next_name())
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / INDEX_FILE).write_text(json.dumps(index, indent=2))
