"""Reads a PEFT adapter, whose changes are added to its base model's tensors as they are read."""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from etils import epath

from meshtrain.language.errors import UserError
from meshtrain.pretrained.family import Family
from meshtrain.pretrained.tensor_files import (
    Entry,
    PublicTensor,
    StoredTensor,
    WeightFile,
    stored_tensors,
)

ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
BASE_FILE = "meshtrain-base.json"  # Says how the base was packed, if it was.
LABELS_FILE = "labels.json"  # Ours. PEFT has no place for a classifier's `id2label`.
PREFIX = "base_model.model."

_FACTOR = re.compile(r"(?P<module>.*)\.lora_(?P<table>embedding_)?A(\.weight)?")
_STACKED_EXPERTS = re.compile(r".*\.experts\.(gate_up|down)_proj")
# These make a layer compute more than a product with one merged kernel.
_UNMERGEABLE = re.compile(r"use_(?!rslora).*|(?!eva|runtime).*_config|alora_.*|layer_replication")
# These change the base model's weights as training starts, and the adapter lacks that change.
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclasses.dataclass(frozen=True)
class AdaptedTensor:
    """A tensor of the base model, plus a change.

    Attributes:
        change: Of the whole tensor or, if it is a stack of experts, of the one with this index.
    """

    base: PublicTensor
    change: Callable[..., np.ndarray]
    is_stack: bool = False

    @property
    def name(self) -> str:
        return self.base.name

    @property
    def shape(self) -> list[int]:
        return self.base.shape

    @property
    def entry(self) -> Entry:
        return Entry.of(self.shape, np.dtype(np.float32))

    def read_bytes(self) -> np.ndarray:
        return self.read().reshape(-1).view(np.uint8)

    def read(self) -> np.ndarray:
        if self.is_stack:
            return np.stack([self[index].read() for index in range(self.shape[0])])
        return self.base.read().astype(np.float32) + self.change()

    def __getitem__(self, index: int) -> "AdaptedTensor":
        return AdaptedTensor(self.base[index], functools.partial(self.change, index))


def with_adapter(
    base: Mapping[str, PublicTensor],
    folder: epath.Path,
    config: Mapping[str, Any],
    canonical: Callable[[str], str],
    family: Family,
) -> dict[str, PublicTensor]:
    """The tensors of the adapted model, by their `canonical` names."""
    _check_is_plain_lora(folder, config)
    if not (folder / ADAPTER_WEIGHTS_FILE).exists():
        raise UserError(f"{folder} has no {ADAPTER_WEIGHTS_FILE}. A pickle is never read.")
    stored = {
        _plain_name(x.name, config): x
        for x in stored_tensors(WeightFile(folder / ADAPTER_WEIGHTS_FILE))
    }
    # What is not a factor was trained whole, such as a classifier's head.
    whole = {canonical(name): x for name, x in stored.items() if ".lora_" not in name}
    plain = {**base, **whole}
    tensors: dict[str, PublicTensor] = dict(plain)
    unread = {name for name in stored if ".lora_" in name or "trainable_tokens" in name}
    for factor in filter(None, map(_FACTOR.fullmatch, stored)):
        module, other = factor["module"], re.sub(r"A(?=(\.weight)?$)", "B", factor[0])
        if other not in stored:
            continue
        factors = _Factors(stored[factor[0]], stored[other], config, module)
        if _STACKED_EXPERTS.fullmatch(module):
            adapted = _of_experts(factors, plain, canonical, family)
        else:
            # PEFT saves one `fan_in_fan_out`, though GPT-2 has kernels of both kinds.
            is_conv = family.model_type == "gpt2" and re.search(r"\.c_(attn|proj|fc)$", module)
            name, transposed = canonical(f"{module}.weight"), bool(factor["table"] or is_conv)
            fits = name in plain and plain[name].shape == factors.shape(transposed)
            change = functools.partial(factors.change, transposed=transposed)
            adapted = {name: AdaptedTensor(plain[name], change)} if fits else {}
        if adapted:
            tensors |= adapted
            unread -= {factor[0], other}
    if unread:
        raise UserError(
            f"the adapter {folder} has {min(unread)}, which fits no tensor of its base model. "
            "Check its base_model_name_or_path, or merge it first with PEFT's merge_and_unload."
        )
    return tensors


def _plain_name(name: str, config: Mapping[str, Any]) -> str:
    """With no trace of PEFT's wrappers. It wraps the experts once for each of their parameters."""
    adapts_down = any(x.endswith("down_proj") for x in config.get("target_parameters") or ())
    name = name.replace(".experts.base_layer.lora_", ".experts.gate_up_proj.lora_")
    outer = "down_proj" if adapts_down else "gate_up_proj"
    name = name.replace(".experts.lora_", f".experts.{outer}.lora_")
    return name.removeprefix(PREFIX).replace(".base_layer.", ".")


@dataclasses.dataclass(frozen=True)
class _Factors:
    """`a` is `[experts * rank, inputs]`, and `b` is `[outputs, rank * experts]`."""

    a: StoredTensor
    b: StoredTensor
    config: Mapping[str, Any]
    module: str

    def shape(self, transposed: bool) -> list[int]:
        return [self.b.shape[0], self.a.shape[1]][:: -1 if transposed else 1]

    @functools.cached_property
    def _values(self) -> list[np.ndarray]:
        return [x.read().astype(np.float32) for x in (self.a, self.b)]

    def change(
        self, expert: int = 0, *, transposed: bool, experts: int = 1, rows: slice = slice(None)
    ) -> np.ndarray:
        a, b = np.split(self._values[0], experts)[expert], self._values[1][rows, expert::experts]
        change = _scale(self.config, self.module, rank=len(a)) * (b @ a)
        return change.T if transposed else change


def _of_experts(
    factors: _Factors,
    base: Mapping[str, PublicTensor],
    canonical: Callable[[str], str],
    family: Family,
) -> dict[str, AdaptedTensor]:
    """PEFT's experts are always stacked. The base's files may have a tensor for each."""
    layer, name = re.findall(r"\d+", factors.module)[0], canonical(factors.module)
    of_layer = {canonical(x.theirs.format(layer, "{}")): x for x in family.weights}
    if not (stacked := of_layer.get(f"{name}[{{}}]")):
        return {}
    transposed = not stacked.transposed  # PEFT's product is `[outputs, inputs]`.
    if name in base:
        count, *shape = base[name].shape
        change = functools.partial(factors.change, transposed=transposed, experts=count)
        fits = shape == factors.shape(transposed) and factors.a.shape[0] % count == 0
        return {name: AdaptedTensor(base[name], change, is_stack=True)} if fits else {}

    adapted, (outputs, inputs) = {}, factors.shape(transposed=False)
    size = outputs // len(stacked.ours)
    for part, ours in enumerate(stacked.ours):
        each = next((x for x, y in of_layer.items() if y.ours == (ours,) and y != stacked), "")
        names = list(itertools.takewhile(base.__contains__, map(each.format, itertools.count())))
        if not names or base[names[0]].shape != [size, inputs]:
            return {}
        rows = slice(part * size, (part + 1) * size)
        change = functools.partial(factors.change, transposed=False, experts=len(names), rows=rows)
        for expert, name in enumerate(names):
            adapted[name] = AdaptedTensor(base[name], functools.partial(change, expert))
    return adapted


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
