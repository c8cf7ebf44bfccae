"""Reads a public checkpoint: its config, and its safetensors straight into shards."""

import functools
import json
import logging
import os
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import safetensors
from etils import epath

from meshtrain.data.tokenizer_files import SIDE_FILES, TOKENIZER_FILE
from meshtrain.language.errors import UserError, abridge
from meshtrain.language.variables import Variable
from meshtrain.pretrained import naming
from meshtrain.pretrained.families import FAMILIES
from meshtrain.pretrained.family import Settings

WEIGHTS_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
# Masks and indices that older versions saved, and second copies of tied weights.
_NOT_WEIGHTS = re.compile(
    r".*(attn\.(attention\.)?(masked_)?bias|position_ids|inv_freq|coder\.embed_tokens\.weight"
    r"|predictions\.decoder\.\w+)"
)

logger = logging.getLogger(__name__)


def resolve_name(name: str) -> str:
    """A folder as an absolute path; a name on the hub as it is."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) else name


@functools.cache
def _download(name: str) -> str:
    import huggingface_hub.utils

    patterns = [*SIDE_FILES, TOKENIZER_FILE, "model*.safetensors", INDEX_FILE]
    if not sys.stderr.isatty():
        huggingface_hub.utils.disable_progress_bars()
    try:
        return huggingface_hub.snapshot_download(name, allow_patterns=patterns)
    except Exception as error:  # The hub's client has no common base for its errors.
        cause = str(error).strip().splitlines()[0]
        raise UserError(
            f"PRETRAINED: {name} is not a folder here, and Hugging Face did not give it ({cause}). "
            "Check the name, or download the model elsewhere and name its folder."
        ) from error


class PublicCheckpoint:
    def __init__(self, name: str) -> None:
        self.name = name
        is_local = name.startswith(("/", ".", "~")) or os.path.exists(name)
        self.folder = epath.Path(os.path.expanduser(name) if is_local else _download(name))
        self.config = self._json("config.json")
        if (kind := self.config.get("model_type")) not in FAMILIES:
            raise UserError(
                f"{name} is of the type {kind!r}, and meshtrain reads only {', '.join(FAMILIES)}"
            )
        self.family = FAMILIES[kind]
        self._tensors = self._open_tensors()

    @property
    def settings(self) -> Settings:
        has_table = "lm_head.weight" in self._tensors
        return self.family.settings(self.config | {"has_output_table": has_table})

    @property
    def labels(self) -> list[str] | None:
        """The names of a fine-tuned classifier's classes."""
        if "classifier.weight" not in self._tensors:
            return None
        count = self._open("classifier.weight").get_shape()[0]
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
            if (sizes := self._open(place.tensor).get_shape()) != wanted:
                return f"{place.tensor} is {sizes}, not {wanted}"
        return None

    def _sharded(
        self, variable: Variable, layers: Sequence[naming.Place], abstract: jax.ShapeDtypeStruct
    ) -> jax.Array:
        """Holds only this host's shards, and one whole layer at a time."""
        sharding: Any = abstract.sharding
        indices = {
            str(i): i for i in sharding.addressable_devices_indices_map(abstract.shape).values()
        }
        shards = {
            key: np.empty(sharding.shard_shape(abstract.shape), abstract.dtype) for key in indices
        }
        for number, place in enumerate(layers):
            file, name = self._tensors[self._key(place.tensor)]
            tensor = file.get_tensor(name)
            part = np.split(tensor.T if place.transposed else tensor, place.parts, -1)[place.part]
            layer = naming.to_ours(part, variable)
            for key, index in indices.items():
                shards[key][number if variable.stack else ...] = layer[index[len(variable.stack) :]]
        return jax.make_array_from_callback(
            abstract.shape, sharding, lambda index: shards[str(index)]
        )

    def _name_unused(self, used: Collection[str]) -> None:
        copies = {"lm_head.weight"} if self.settings["tied"] else set()
        unused = [name for key, (_, name) in self._tensors.items() if key not in {*used, *copies}]
        if unused := [name for name in unused if not _NOT_WEIGHTS.fullmatch(name)]:
            logger.warning("These weights of %s are not used: %s.", self.name, abridge(unused, 20))

    def _key(self, name: str) -> str:
        """The same for a tensor's name in any version's spelling."""
        name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace(
            "LayerNorm.beta", "LayerNorm.bias"
        )
        return name.removeprefix(self.family.prefix)

    def _open(self, tensor: str) -> Any:
        file, name = self._tensors[self._key(tensor)]
        return file.get_slice(name)

    def _open_tensors(self) -> dict[str, tuple[Any, str]]:
        names = {WEIGHTS_FILE}
        if not (self.folder / WEIGHTS_FILE).exists():
            if not (self.folder / INDEX_FILE).exists():
                raise UserError(
                    f"{self.name} has no {WEIGHTS_FILE}. A pickle such as pytorch_model.bin can "
                    "run code, so it is never read; save the model again with save_pretrained."
                )
            names = set(self._json(INDEX_FILE).get("weight_map", {}).values())
        tensors: dict[str, tuple[Any, str]] = {}
        for path in (self.folder / name for name in sorted(names)):
            try:
                file = safetensors.safe_open(os.fspath(path), "numpy")
            except (OSError, safetensors.SafetensorError) as error:
                raise UserError(f"cannot read {path}: {error}. Download it again.") from error
            tensors |= {self._key(name): (file, name) for name in file.keys()}  # noqa: SIM118
        return tensors

    def _json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.folder / name).read_bytes()))
        except (OSError, ValueError) as error:
            raise UserError(f"PRETRAINED: cannot read {self.folder / name}: {error}") from error
