"""Reads a PEFT adapter, whose changes are added to its base model's tensors as they are read."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from etils import epath

from meshtrain.language.errors import UserError
from meshtrain.pretrained.tensor_files import StoredTensor, WeightFile, stored_tensors

ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
LABELS_FILE = "labels.json"  # Ours. PEFT has no place for a classifier's `id2label`.
PREFIX = "base_model.model."

_FACTOR = re.compile(r"(?P<module>.*)\.lora_(?P<table>embedding_)?A(\.weight)?")
# These make a layer compute more than a product with one merged kernel.
_UNMERGEABLE = re.compile(r"use_(?!rslora).*|(?!eva|runtime).*_config|alora_.*|layer_replication")
# These change the base model's weights as training starts, and the adapter lacks that change.
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclasses.dataclass(frozen=True)
class AdaptedTensor:
    """A kernel or a table of the base model, plus `scale * b @ a`."""

    base: StoredTensor
    a: StoredTensor
    b: StoredTensor
    scale: float
    transposed: bool

    @property
    def name(self) -> str:
        return self.base.name

    @property
    def shape(self) -> list[int]:
        return self.base.shape

    def read(self) -> np.ndarray:
        base, a, b = (x.read().astype(np.float32) for x in (self.base, self.a, self.b))
        change = self.scale * (b @ a)
        return base + (change.T if self.transposed else change)


def with_adapter(
    base: Mapping[str, StoredTensor],
    folder: epath.Path,
    config: Mapping[str, Any],
    canonical: Callable[[str], str],
    is_gpt2: bool,
) -> dict[str, StoredTensor | AdaptedTensor]:
    """The tensors of the adapted model, by their `canonical` names."""
    _check_is_plain_lora(folder, config)
    if not (folder / ADAPTER_WEIGHTS_FILE).exists():
        raise UserError(f"{folder} has no {ADAPTER_WEIGHTS_FILE}. A pickle is never read.")
    stored = {
        x.name.removeprefix(PREFIX).replace(".base_layer.", "."): x
        for x in stored_tensors(WeightFile(folder / ADAPTER_WEIGHTS_FILE))
    }
    # What is not a factor was trained whole, such as a classifier's head.
    whole = {canonical(name): x for name, x in stored.items() if ".lora_" not in name}
    plain = {**base, **whole}
    tensors: dict[str, StoredTensor | AdaptedTensor] = dict(plain)
    unread = {name for name in stored if ".lora_" in name or "trainable_tokens" in name}
    for factor in filter(None, map(_FACTOR.fullmatch, stored)):
        module, other = factor["module"], re.sub(r"A(?=(\.weight)?$)", "B", factor[0])
        name = canonical(f"{module}.weight")
        if name in plain and other in stored:
            a, b = stored[factor[0]], stored[other]
            # PEFT saves one `fan_in_fan_out`, though GPT-2 has kernels of both kinds.
            transposed = bool(
                factor["table"] or (re.search(r"\.c_(attn|proj|fc)$", module) and is_gpt2)
            )
            if [b.shape[0], a.shape[1]][:: -1 if transposed else 1] == plain[name].shape:
                scale = _scale(config, module, rank=a.shape[0])
                tensors[name] = AdaptedTensor(plain[name], a, b, scale, transposed)
                unread -= {factor[0], other}
    if unread:
        raise UserError(
            f"the adapter {folder} has {min(unread)}, which fits no tensor of its base model. "
            "Check its base_model_name_or_path, or merge it first with PEFT's merge_and_unload."
        )
    return tensors


def _scale(config: Mapping[str, Any], module: str, rank: int) -> float:
    patterns = config.get("alpha_pattern") or {}
    alphas = (alpha for key, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
    alpha: float = next(alphas, config.get("lora_alpha", 8))
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _check_is_plain_lora(folder: epath.Path, config: Mapping[str, Any]) -> None:
    options = [key for key in config if config[key] and _UNMERGEABLE.fullmatch(key)]
    if config.get("peft_type") != "LORA":
        options.append("peft_type")
    if str(config.get("init_lora_weights")).startswith(_INITS_THAT_CHANGE_THE_BASE):
        options.append("init_lora_weights")
    if options:
        raise UserError(
            f"the adapter {folder} has {options[0]} = {config[options[0]]!r}, and meshtrain reads "
            "only plain LoRA. Merge it first, with PEFT's merge_and_unload."
        )
