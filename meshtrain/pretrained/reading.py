"""Reads a public checkpoint: its config, and its safetensors straight into shards."""

import json
import logging
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath

from meshtrain.data.files.paths import absolute
from meshtrain.data.text.tokenizer_files import SIDE_FILES, TOKENIZER_FILE
from meshtrain.language.errors import UserError, abridge
from meshtrain.language.variables import Variable
from meshtrain.pretrained import hub, naming
from meshtrain.pretrained.families import FAMILIES
from meshtrain.pretrained.family import Settings
from meshtrain.pretrained.tensor_files import StoredTensor, stored_tensors

WEIGHTS_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_HUB_FILES = (*SIDE_FILES, TOKENIZER_FILE, "model*.safetensors", INDEX_FILE)
# Masks and indices that older versions saved, and second copies of tied weights.
_NOT_WEIGHTS = re.compile(
    r".*(attn\.(attention\.)?(masked_)?bias|position_ids|inv_freq|coder\.embed_tokens\.weight"
    r"|predictions\.decoder\.\w+)"
)

logger = logging.getLogger(__name__)


def resolve_name(name: str) -> str:
    """A folder as an absolute path; a name on the hub as it is."""
    return absolute(name) if "://" in name or os.path.exists(os.path.expanduser(name)) else name


def _is_folder(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or "://" in name or os.path.exists(name)


class PublicCheckpoint:
    """`name` is a folder, on a disk or in a bucket, or else `model[@revision]` on the hub."""

    def __init__(self, name: str) -> None:
        self.name = name
        folder = os.path.expanduser(name) if _is_folder(name) else hub.download(name, _HUB_FILES)
        self.folder = epath.Path(folder)
        self.config = self._json("config.json")
        if (kind := self.config.get("model_type")) not in FAMILIES:
            raise UserError(
                f"{name} is of the type {kind!r}, and meshtrain reads only {', '.join(FAMILIES)}"
            )
        self.family = FAMILIES[kind]
        self._tensors = {
            self._key(tensor.name): tensor
            for file in self._weight_files()
            for tensor in stored_tensors(self.folder / file)
        }

    @property
    def settings(self) -> Settings:
        has_table = "lm_head.weight" in self._tensors
        return self.family.settings(self.config | {"has_output_table": has_table})

    @property
    def labels(self) -> list[str] | None:
        """The names of a fine-tuned classifier's classes."""
        if "classifier.weight" not in self._tensors:
            return None
        count = self._stored("classifier.weight").shape[0]
        return [self.config.get("id2label", {}).get(str(i), f"LABEL_{i}") for i in range(count)]

    def read(
        self, variables: Sequence[Variable], abstract: Mapping[str, jax.ShapeDtypeStruct]
    ) -> tuple[dict[str, jax.Array], dict[str, str]]:
        """The variables that it holds, and why each of the others cannot be read."""
        arrays, faults, used = {}, {}, set[str]()
        places = naming.places(self.family, variables)
        for variable in variables:
            layers = places.get(variable.name, [])
            if fault := self._fault(variable, layers):
                faults[variable.name] = fault
            else:
                arrays[variable.name] = self._sharded(variable, layers, abstract[variable.name])
                used.update(self._key(place.tensor) for place in layers)
        self._name_unused(used)
        return arrays, faults

    def _fault(self, variable: Variable, layers: Sequence[naming.Place]) -> str | None:
        if not layers:
            return f"{self.family.model_type} has nothing like it"
        *leading, last = naming.their_sizes(variable, self.settings["vocab_size"])
        for place in layers:
            if self._key(place.tensor) not in self._tensors:
                return f"there is no {place.tensor}"
            wanted = [*leading, last * place.parts][:: -1 if place.transposed else 1]
            if (sizes := self._stored(place.tensor).shape) != wanted:
                return f"{place.tensor} is {sizes}, not {wanted}"
        return None

    def _sharded(
        self, variable: Variable, layers: Sequence[naming.Place], abstract: jax.ShapeDtypeStruct
    ) -> jax.Array:
        """Holds only this host's shards, and one whole layer at a time.

        A layer that lies on other hosts alone, as in a pipeline, is not read.
        """
        sharding: Any = abstract.sharding
        indices = {
            str(i): i for i in sharding.addressable_devices_indices_map(abstract.shape).values()
        }
        shards = {
            key: np.empty(sharding.shard_shape(abstract.shape), abstract.dtype) for key in indices
        }
        depth = len(variable.stack)
        numbers = np.arange(len(layers)).reshape(variable.stack.sizes)
        held = {key: numbers[index[:depth]] for key, index in indices.items()}  # By each shard.
        for number in np.unique(list(held.values())):
            place = layers[number]
            tensor = self._stored(place.tensor).read()
            part = np.split(tensor.T if place.transposed else tensor, place.parts, -1)[place.part]
            layer = naming.to_ours(part, variable)
            for key, index in indices.items():
                shards[key][held[key] == number] = layer[index[depth:]]
        return jax.make_array_from_callback(
            abstract.shape, sharding, lambda index: shards[str(index)]
        )

    def _name_unused(self, used: Collection[str]) -> None:
        copies = {"lm_head.weight"} if self.settings["tied"] else set()
        unused = [x.name for key, x in self._tensors.items() if key not in {*used, *copies}]
        if unused := [name for name in unused if not _NOT_WEIGHTS.fullmatch(name)]:
            logger.warning("These weights of %s are not used: %s.", self.name, abridge(unused, 20))

    def _key(self, name: str) -> str:
        """The same for a tensor's name in any version's spelling."""
        name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace(
            "LayerNorm.beta", "LayerNorm.bias"
        )
        return name.removeprefix(self.family.prefix)

    def _stored(self, tensor: str) -> StoredTensor:
        return self._tensors[self._key(tensor)]

    def _weight_files(self) -> list[str]:
        try:
            if (self.folder / WEIGHTS_FILE).exists():
                return [WEIGHTS_FILE]
            if (self.folder / INDEX_FILE).exists():
                return sorted(set(self._json(INDEX_FILE).get("weight_map", {}).values()))
        except OSError as error:
            raise UserError(f"PRETRAINED: cannot read {self.folder}: {error}") from error
        raise UserError(
            f"{self.name} has no {WEIGHTS_FILE}. A pickle such as pytorch_model.bin can "
            "run code, so it is never read; save the model again with save_pretrained."
        )

    def _json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.folder / name).read_bytes()))
        except (OSError, ValueError) as error:
            raise UserError(f"PRETRAINED: cannot read {self.folder / name}: {error}") from error
