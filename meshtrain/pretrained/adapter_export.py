"""Writes a run's LoRA adapters as a folder that PEFT loads.

PEFT has one adapter for each of their layers. Where they fuse several of ours, as GPT-2's `c_attn`
does, its rank is the sum of ours, and its second factor is block-diagonal.

A module with a variable that was trained whole is saved whole, with any adapter merged into it.
PEFT unties what it replaces, so each module that shares such a variable is saved too.

In transformers, a layer's experts are two stacked parameters of one module. PEFT wraps that module
once for each, and keeps all the experts' factors in one pair.
"""

import collections
import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from etils import epath

from meshtrain.language.graph import Variable
from meshtrain.layers.lora import LoRA
from meshtrain.models import Classifier, EncoderDecoder, LanguageModel, Model
from meshtrain.pretrained import naming
from meshtrain.pretrained.adapter_import import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_WEIGHTS_FILE,
    BASE_FILE,
    LABELS_FILE,
    PREFIX,
)
from meshtrain.pretrained.family import Family
from meshtrain.pretrained.reading import OUTPUT_TABLE

_TASK_TYPES = {LanguageModel: "CAUSAL_LM", EncoderDecoder: "SEQ_2_SEQ_LM", Classifier: "SEQ_CLS"}
_HEADS = ("classifier", "pre_classifier")  # PEFT takes these whole from any classifier's adapter.

ReadToHost = Callable[[Sequence[str]], Mapping[str, np.ndarray]]

logger = logging.getLogger(__name__)


class _Tensor(NamedTuple):
    """One of their tensors: a layer of each variable of a match."""

    match: naming.Match
    layer: int


class AdapterExport:
    """The two files of an adapter. Every host makes one, and the first writes it.

    Args:
        read: Gives the named variables, each kernel with its adapter merged into it.
        text_module: Their name for `model`, which is longer in a multimodal base.
    """

    def __init__(
        self,
        lora: LoRA,
        model: Model,
        family: Family,
        variables: Sequence[Variable],
        vocab_size: int,
        read: ReadToHost,
        text_module: str,
    ) -> None:
        self._lora, self._family = lora, family
        self._labels = getattr(model, "labels", None) or ()
        self._task_type = next(
            (x for cls, x in _TASK_TYPES.items() if isinstance(model, cls)), None
        )
        base = [variable for variable in variables if not lora.adds(variable.name)]
        tensors = _their_tensors(family, base, has_copies=not isinstance(model, Classifier))
        tensors = {re.sub(r"^model\b", text_module, name): x for name, x in tensors.items()}
        self._whole = _outermost(
            module for name, tensor in tensors.items() for module in _modules_to_save(name, tensor)
        )
        whole = {name: x for name, x in tensors.items() if _is_within(name, self._whole)}
        factors = [variable.name for variable in variables if lora.adds(variable.name)]
        in_whole = {variable.name for x in whole.values() for variable in x.match.variables}
        weights = read([*factors, *sorted(in_whole)])

        # By their name: a tensor that is saved whole, or its factors. Experts have one each.
        saved, adapted = collections.defaultdict(list), collections.defaultdict(list)
        for name, (match, layer) in tensors.items():
            if name in whole:
                layers = [_layer(v, weights[v.name], layer) for v in match.variables]
                saved[naming.unindexed(name)[0]].append(match.to_theirs(layers, vocab_size))
            elif any(weights.keys() & lora.beside(variable.name) for variable in match.variables):
                target = naming.unindexed(name)[0].removesuffix(".weight")
                adapted[target].append(_fused_factors(match, layer, weights, lora))

        self._tensors = {name: x[0] if name in whole else np.stack(x) for name, x in saved.items()}
        self._ranks = {target: len(pairs[0][1]) for target, pairs in adapted.items()}
        self._parameters = sorted(x for x in adapted if f"{x}[0]" in tensors)
        for target, pairs in adapted.items():
            a, b = (np.stack(x) for x in zip(*pairs, strict=True))
            module = self._wrapper(target) if target in self._parameters else target
            self._tensors[f"{module}.lora_A.weight"] = a.mT.reshape(-1, a.shape[1])
            self._tensors[f"{module}.lora_B.weight"] = b.T.reshape(b.shape[2], -1)

    def _wrapper(self, parameter: str) -> str:
        """The module that has a parameter's factors. That of `down_proj` is outermost."""
        module, _, name = parameter.rpartition(".")
        is_inner = name != "down_proj" and f"{module}.down_proj" in self._parameters
        return f"{module}.base_layer" if is_inner else module

    @property
    def adapts_a_module(self) -> bool:
        """False if every adapted module is saved whole. PEFT refuses such an adapter."""
        return bool(self._ranks)

    def write(self, folder: epath.Path, base: str | None, packed_dtype: str | None) -> None:
        """`base` is the folder or the hub's `model[@revision]` that has the frozen weights."""
        lora, revision = self._lora, ""
        folder.mkdir(exist_ok=True)
        if packed_dtype:
            (folder / BASE_FILE).write_text(
                json.dumps({"base": base, "FROZEN_DTYPE": packed_dtype})
            )
            logger.info(
                "The adapter belongs to %s with its dense layers in %s. The merged model has those "
                "rounded weights.",
                base or "the run's base",
                packed_dtype,
            )
        if base and not epath.Path(base).exists():
            base, _, revision = base.partition("@")
        fused = {re.escape(name): rank for name, rank in self._ranks.items() if rank != lora.rank}
        config = {
            "peft_type": "LORA",
            "task_type": self._task_type,
            "base_model_name_or_path": base,
            "revision": revision or None,
            "r": lora.rank,
            "lora_alpha": lora.alpha,
            "target_modules": sorted(self._ranks.keys() - self._parameters),
            "target_parameters": self._parameters or None,
            "rank_pattern": fused,
            "alpha_pattern": {module: lora.scale * rank for module, rank in fused.items()},
            "modules_to_save": self._whole or None,
            # GPT-2's layers keep their kernels as ours do.
            "fan_in_fan_out": self._family.model_type == "gpt2",
        }
        named = {PREFIX + x: np.array(y, np.float32, order="C") for x, y in self._tensors.items()}
        (folder / ADAPTER_WEIGHTS_FILE).write_bytes(safetensors.numpy.save(named))
        (folder / ADAPTER_CONFIG_FILE).write_text(json.dumps(config, indent=2))
        if self._labels:
            (folder / LABELS_FILE).write_text(json.dumps(dict(enumerate(map(str, self._labels)))))


def _their_tensors(
    family: Family, base: Sequence[Variable], has_copies: bool
) -> dict[str, _Tensor]:
    """Every tensor of their model by its name, with those that are tied to another."""
    matches = naming.matches(family, base, prefers=lambda name: name.endswith("]"))
    tensors = {name: _Tensor(x, layer) for x in matches for layer, name in enumerate(x.tensors)}
    copies = dict(family.copies) if has_copies else {}
    if any(weight.theirs == OUTPUT_TABLE for weight in family.weights):
        copies[OUTPUT_TABLE] = next(x.tensors[0] for x in matches if "embedding" in x.weight.ours)
    return {copy: tensors[original] for copy, original in copies.items()} | tensors


def _modules_to_save(name: str, tensor: _Tensor) -> list[str]:
    if (top := name.partition(".")[0]) in _HEADS:
        return [top]
    is_trained = any(_is_trained(variable) for variable in tensor.match.variables)
    return [name.rpartition(".")[0]] if is_trained else []


def _is_trained(variable: Variable) -> bool:
    return not variable.is_frozen and bool(variable.trainable or variable.steering)


def _outermost(modules: Iterable[str]) -> list[str]:
    distinct = sorted(set(modules))
    return [module for module in distinct if not _is_within(module, distinct)]


def _is_within(name: str, modules: Sequence[str]) -> bool:
    return name.startswith(tuple(f"{module}." for module in modules))


def _fused_factors(
    match: naming.Match, layer: int, trained: Mapping[str, np.ndarray], lora: LoRA
) -> tuple[np.ndarray, np.ndarray]:
    """One layer's factors, `[inputs, ranks]` and `[ranks, outputs]`, for kernels side by side."""
    all_a, all_b, rank = [], [], lora.rank
    outputs = [v.shape - naming.stack_of(v) - (v.input_dims or ()) for v in match.variables]
    for part, kernel in enumerate(match.variables):
        if trained.keys() & lora.beside(kernel.name):
            a, b = (_layer(kernel, trained[name], layer) for name in lora.beside(kernel.name))
            parts = [np.zeros((rank, shape.size), b.dtype) for shape in outputs]
            parts[part] = b.reshape(rank, -1)
            all_a.append(a.reshape(-1, rank))
            all_b.append(match.fused(parts))
    return np.concatenate(all_a, axis=1), np.concatenate(all_b)


def _layer(variable: Variable, weights: np.ndarray, number: int) -> np.ndarray:
    return weights[np.unravel_index(number, naming.stack_of(variable).sizes)]
