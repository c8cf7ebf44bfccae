"""Reads a public checkpoint: its config, and its safetensors straight into shards."""

import functools
import json
import logging
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from meshtrain.data.text.tokenizer_files import (
    FILES_BESIDE_A_TOKENIZER,
    NAMED_TEMPLATES_FOLDER,
    TOKENIZER_FILE,
    WORDPIECE_FILE,
    load_vocabulary,
)
from meshtrain.data.text.vocabulary import Vocabulary
from meshtrain.language.errors import UserError, abridge, located
from meshtrain.language.graph import Variable
from meshtrain.language.packing import SCALES_SUFFIX, Packing
from meshtrain.paths.buckets import is_in_bucket
from meshtrain.pretrained import hub, multimodal, naming
from meshtrain.pretrained.adapter_import import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_WEIGHTS_FILE,
    BASE_FILE,
    LABELS_FILE,
    with_adapter,
)
from meshtrain.pretrained.families import FAMILIES
from meshtrain.pretrained.family import Settings
from meshtrain.pretrained.quantized import dequantized, scheme_of
from meshtrain.pretrained.tensor_files import PublicTensor, StoredTensor, WeightFile, stored_tensors
from meshtrain.pretrained.unknown_fields import unknown_fields

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"  # Lists the files, if there are several.
OUTPUT_TABLE = "lm_head.weight"
_HUB_FILES = (
    *FILES_BESIDE_A_TOKENIZER,
    *multimodal.PROCESSOR_FILES,
    TOKENIZER_FILE,
    WORDPIECE_FILE,
    INDEX_FILE,
    f"{NAMED_TEMPLATES_FOLDER}/*.jinja",
    ADAPTER_CONFIG_FILE,
    ADAPTER_WEIGHTS_FILE,
    BASE_FILE,
    LABELS_FILE,
)
# Causal masks, indices and rotary frequencies, which older versions saved.
_NOT_WEIGHTS = re.compile(r".*(attn\.(attention\.)?(masked_)?bias|position_ids|inv_freq)")

logger = logging.getLogger(__name__)


def _is_folder(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or is_in_bucket(name) or os.path.exists(name)


def _folder_of(name: str) -> epath.Path:
    """For a model on the hub, it need not have the weights."""
    return (
        epath.Path(os.path.expanduser(name)) if _is_folder(name) else hub.download(name, _HUB_FILES)
    )


def _weight_files(name: str) -> list[WeightFile]:
    folder = _folder_of(name)

    def opened(file: str) -> WeightFile:
        return WeightFile(folder / file) if _is_folder(name) else hub.HubFile(name, folder / file)

    try:
        if (folder / INDEX_FILE).exists() and not (folder / WEIGHTS_FILE).exists():
            file_of_tensor = _read_json(folder / INDEX_FILE).get("weight_map", {})
            return list(map(opened, sorted(set(file_of_tensor.values()))))
        return [file] if (file := opened(WEIGHTS_FILE)).exists() else []
    except OSError as error:
        raise UserError(f"PRETRAINED: cannot read {folder}: {error}") from error


def _read_json(path: epath.Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError) as error:
        raise UserError(f"PRETRAINED: cannot read {path}: {error}") from error


def _base_of(adapter: str, config: Mapping[str, Any]) -> str:
    """The name of an adapter's base model. As in transformers, one beside it comes first."""
    if _weight_files(adapter):
        return adapter
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not name:
        raise UserError(f"the adapter {adapter} names no base model. Copy that model's files in.")
    base = f"{name}@{revision}" if revision and not _is_folder(name) else name
    with located(f"{adapter} is an adapter of {name}"):
        _read_json(_folder_of(base) / CONFIG_FILE)
    return base


class Gap(NamedTuple):
    """What the first weights of a run lack of one variable."""

    reason: str
    kept: np.ndarray | None = None  # True where they do have it. It broadcasts to the variable.


class PublicCheckpoint:
    """A model as transformers saves it. Opening one reads its config and its files' headers.

    Args:
        name: A folder, on a disk or in a bucket, or else `model[@revision]` on the hub. It may
            hold a PEFT adapter, which is then merged into its base model.

    Attributes:
        folder: That of the model or, for an adapter, of its base.
        adapter: The adapter's folder, if there is one.
        whole_config: Its `config.json`.
        config: The same or, if it also sees images, that of its text model.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.folder, self.adapter = _folder_of(name), None
        if (self.folder / ADAPTER_CONFIG_FILE).exists():
            self.adapter, adapter_config = (
                self.folder,
                _read_json(self.folder / ADAPTER_CONFIG_FILE),
            )
            name = _base_of(name, adapter_config)
            self.folder = _folder_of(name)
        self.whole_config = _read_json(self.folder / CONFIG_FILE)
        scheme = scheme_of(self.whole_config, self.name)
        self.whole_config.pop("quantization_config", None)  # An export has floats.
        stored = dequantized(
            [x for file in _weight_files(name) for x in stored_tensors(file)], scheme
        )
        has_output_table = any(x.name.endswith(OUTPUT_TABLE) for x in stored)
        self.config = multimodal.text_config(self.whole_config, has_output_table)
        model_type = self.config.get("model_type")
        if model_type not in FAMILIES:
            raise UserError(
                f"{self.name} is of the type {model_type!r}, "
                f"and meshtrain reads only {', '.join(FAMILIES)}"
            )
        self.family = FAMILIES[model_type]
        if not stored:
            raise UserError(
                f"{name} has no {WEIGHTS_FILE}. A pickle such as pytorch_model.bin can "
                "run code, so it is never read; save the model again with save_pretrained."
            )
        base = {self._canonical(x.name): x for x in stored}
        self._names = {name: x.name for name, x in base.items()}
        self._tensors: dict[str, PublicTensor] = dict(base)
        if self.adapter:
            self._adapt(base, self.adapter, adapter_config)

    def vocabulary(self) -> Vocabulary:
        """Its tokenizer. An adapter may have its own, with new tokens or another chat template."""
        if self.adapter and (self.adapter / TOKENIZER_FILE).exists():
            return load_vocabulary(self.adapter, base=self.folder)
        return load_vocabulary(self.folder)

    def _adapt(
        self, base: dict[str, PublicTensor], folder: epath.Path, config: Mapping[str, Any]
    ) -> None:
        """PEFT changes each of two tied tables by itself, and may have given them more rows."""
        table = self._canonical(self._table)
        if self.family.settings(self._config_and_facts)["tied"] and self._has_an_output_table:
            base.setdefault(OUTPUT_TABLE, base[table])
        self._tensors = with_adapter(base, folder, config, self._canonical, self.family)
        if (folder / BASE_FILE).exists():
            logger.warning(
                "%s was trained on its base in %s, and is now added to the base as it is. The "
                "model that was trained is the merged export beside it.",
                self.name,
                _read_json(folder / BASE_FILE).get("FROZEN_DTYPE"),
            )
        if (folder / LABELS_FILE).exists():
            self.config["id2label"] = _read_json(folder / LABELS_FILE)
        if self._tensors.get(OUTPUT_TABLE) is self._tensors[table] is base[table]:
            self._tensors.pop(OUTPUT_TABLE)
        self.config["vocab_size"] = self._tensors[table].shape[0]

    @property
    def _table(self) -> str:
        return next(x.theirs for x in self.family.weights if x.ours == ("embedding",))

    @property
    def _has_an_output_table(self) -> bool:
        return any(weight.theirs == OUTPUT_TABLE for weight in self.family.weights)

    @functools.cached_property
    def settings(self) -> Settings:
        """Our settings for this model."""
        settings = self.family.settings(self._config_and_facts)
        if settings["tied"] and self._contradicts(OUTPUT_TABLE, self._table):
            logger.warning(
                "The config of %s ties its two tables, but its %s differs from the input's. "
                "As in transformers 5, both are used.",
                self.name,
                OUTPUT_TABLE,
            )
            settings["tied"] = False
        return settings

    def check_is_understood(self, ignored_fields: Collection[str]) -> None:
        """Refuses a field of the config that might change the result, unless the user waives it."""
        unknown = unknown_fields(self.family, self._config_and_facts)
        unknown = [key for key in unknown if key in self.config and key not in ignored_fields]
        if unknown:
            values = ", ".join(f"{key} = {self.config[key]!r}" for key in unknown)
            raise UserError(
                f"the config of {self.name} has {values}, which meshtrain does not know for the "
                f"type {self.family.model_type}. If that cannot change the model's results, set "
                f"IGNORED_CONFIG_FIELDS = {unknown}."
            )

    @property
    def labels(self) -> list[str] | None:
        """The names of a fine-tuned classifier's outputs, or None for any other model."""
        heads = [x.theirs for x in self.family.weights if x.ours == ("classifier/kernel",)]
        if not heads or self._canonical(heads[0]) not in self._tensors:
            return None
        class_count = self._stored(heads[0]).shape[0]
        names = self.config.get("id2label", {})
        return [names.get(str(index), f"LABEL_{index}") for index in range(class_count)]

    def has(self, name: str) -> bool:
        """Whether it has a tensor that a `Match` names."""
        name, expert = naming.unindexed(self._canonical(name))
        return name in self._tensors and (expert is None or expert < self._tensors[name].shape[0])

    def spelling(self, name: str) -> str:
        """A family's name for a tensor, as this checkpoint's files have it."""
        return self._names.get(self._canonical(name), name)

    def gaps(self, variables: Sequence[Variable], vocab_size: int) -> dict[str, Gap]:
        """What it lacks of each variable that it cannot give whole. Warns of unused tensors."""
        gaps = {x.name: Gap(f"{self.family.model_type} has nothing like it") for x in variables}
        for match in naming.matches(self.family, variables, self.has):
            faults = self._faults(match)
            for variable in match.variables:
                if gap := self._gap(variable, faults, vocab_size):
                    gaps[variable.name] = gap
                else:
                    del gaps[variable.name]
        if unused := [tensor.name for tensor in self.unused(variables)]:
            logger.warning("These weights of %s are not used: %s.", self.name, abridge(unused, 20))
        return gaps

    def unused(self, variables: Sequence[Variable]) -> list[PublicTensor]:
        """Its other weights. Refuses a second copy of one that differs from its original."""
        used = {
            naming.unindexed(self._canonical(name))[0]
            for match in naming.matches(self.family, variables, self.has)
            for name, fault in zip(match.tensors, self._faults(match), strict=True)
            if not fault
        }
        for copy, original in self.family.copies.items():
            if self._canonical(original) in used and self._contradicts(copy, original):
                raise UserError(
                    f"in {self.name}, {copy} differs from {original}, though the config ties "
                    "them. meshtrain has one variable for both; remove the one that is wrong."
                )
        used |= set(map(self._canonical, self.family.copies))
        if self.settings["tied"]:
            used.add(OUTPUT_TABLE)
        return [
            tensor
            for name, tensor in self._tensors.items()
            if name not in used and not _NOT_WEIGHTS.fullmatch(tensor.name)
        ]

    def read(
        self,
        variables: Sequence[Variable],
        abstract: Mapping[str, jax.ShapeDtypeStruct],
        packings: Mapping[str, Packing] | None = None,
    ) -> dict[str, jax.Array]:
        """Reads those of a model's variables that `abstract` names, sharded as it says.

        Every host must call this alike. Each holds only its shards and one whole tensor. What a
        `Gap` does not keep is zero.

        Args:
            packings: Of the variables for which `abstract` has codes and scales.
        """
        arrays: dict[str, jax.Array] = {}
        packers = {name: jax.jit(packing.pack) for name, packing in (packings or {}).items()}
        for match in naming.matches(self.family, variables, self.has):
            shards = {
                name: _LocalShards(v, abstract[name])
                for v in match.variables
                for name in (v.name, v.name + SCALES_SUFFIX)
                if v.name in abstract and name in abstract
            }
            for number, fault in enumerate(self._faults(match)) if shards else ():
                if fault:
                    continue
                tensor = self._stored(match.tensors[number]).read()
                layers = match.to_ours(tensor, self.settings["vocab_size"])
                for variable, layer in zip(match.variables, layers, strict=True):
                    if pack := packers.get(variable.name):
                        layer, scales = jax.device_get(pack(layer))
                        shards[variable.name + SCALES_SUFFIX].fill(number, scales)
                    if variable.name in shards:
                        shards[variable.name].fill(number, layer)
            arrays |= {name: local.on_devices() for name, local in shards.items()}
        return arrays

    def _gap(self, variable: Variable, faults: Sequence[str | None], vocab_size: int) -> Gap | None:
        if reason := next(filter(None, faults), None):
            stack = naming.stack_of(variable)
            kept = np.array([fault is None for fault in faults])
            kept = kept.reshape((*stack.sizes, *[1] * len(variable.shape - stack)))
            return Gap(reason, kept if kept.any() else None)
        if "vocab" in variable.shape and vocab_size > (rows := self.settings["vocab_size"]):
            kept = np.indices(variable.shape.sizes, sparse=True)[0] < rows
            return Gap(f"it has {rows} of the {vocab_size} tokens", kept)
        return None

    def _faults(self, match: naming.Match) -> list[str | None]:
        """For each layer, None if its tensor is there and has the right shape."""
        wanted = match.their_shape(self.settings["vocab_size"])

        def fault(name: str) -> str | None:
            if not self.has(name):
                return f"there is no {name}"
            found = self._stored(name).shape
            return f"{name} is {found}, not {wanted}" if found != wanted else None

        return list(map(fault, match.tensors))

    def _contradicts(self, copy: str, original: str) -> bool:
        """Whether the file has both tensors, and they differ."""
        if not {self._canonical(copy), self._canonical(original)} <= self._tensors.keys():
            return False
        first, second = self._stored(copy), self._stored(original)
        if isinstance(first, StoredTensor) and isinstance(second, StoredTensor):
            is_remote = first.file.is_remote or second.file.is_remote
            if is_remote and first.dtype == second.dtype:
                return first.ends() != second.ends()
        return not np.array_equal(first.read(), second.read())

    def _canonical(self, name: str) -> str:
        """A tensor's name in one spelling, whichever version of transformers wrote it."""
        name = name.replace("LayerNorm.gamma", "LayerNorm.weight")
        name = name.replace("LayerNorm.beta", "LayerNorm.bias")
        return re.sub(r"(language|text)_model\.", "", name).removeprefix(self.family.prefix)

    def _stored(self, name: str) -> PublicTensor:
        name, expert = naming.unindexed(self._canonical(name))
        return self._tensors[name] if expert is None else self._tensors[name][expert]

    @property
    def _config_and_facts(self) -> dict[str, Any]:
        return self.config | {"has_output_table": OUTPUT_TABLE in self._tensors}


class _LocalShards:
    """This host's shards of a variable, `[*stack, *layer_shape]`, filled a layer at a time."""

    def __init__(self, variable: Variable, abstract: jax.ShapeDtypeStruct) -> None:
        self._shape = abstract.shape
        self._sharding: Any = abstract.sharding
        stack = naming.stack_of(variable)
        self._layer_numbers = np.arange(stack.size).reshape(stack.sizes)
        # Replicas of a shard have the same index. Its text is the key, as a slice has no hash.
        device_indices = self._sharding.addressable_devices_indices_map(self._shape).values()
        self._indices = {str(index): index for index in device_indices}
        shard_shape = self._sharding.shard_shape(self._shape)
        self._shards = {key: np.zeros(shard_shape, abstract.dtype) for key in self._indices}

    def fill(self, number: int, layer: np.ndarray) -> None:
        """Keeps the parts of a whole layer that lie here. In a pipeline there may be none."""
        stack_rank = self._layer_numbers.ndim
        for key, index in self._indices.items():
            is_this_layer = self._layer_numbers[index[:stack_rank]] == number  # [*stack_shard]
            self._shards[key][is_this_layer] = layer[index[stack_rank:]]

    def on_devices(self) -> jax.Array:
        return jax.make_array_from_callback(
            self._shape, self._sharding, lambda index: self._shards[str(index)]
        )
