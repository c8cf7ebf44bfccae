"""Writes a run's LoRA adapters as a folder that PEFT loads.

PEFT has one adapter for each of their layers. Where they fuse several of ours, as GPT-2's `c_attn`
does, its rank is the sum of ours, and its second factor is block-diagonal.

A module with a variable that was trained whole is saved whole, with any adapter merged into it.
PEFT unties what it replaces, so each module that shares such a variable is saved too.
"""

import json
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
    LABELS_FILE,
    PREFIX,
)
from meshtrain.pretrained.family import Family
from meshtrain.pretrained.reading import OUTPUT_TABLE

_TASK_TYPES = {LanguageModel: "CAUSAL_LM", EncoderDecoder: "SEQ_2_SEQ_LM", Classifier: "SEQ_CLS"}
_HEADS = ("classifier", "pre_classifier")  # PEFT takes these whole from any classifier's adapter.

ReadToHost = Callable[[Sequence[str]], Mapping[str, np.ndarray]]


class _Tensor(NamedTuple):
    """One of their tensors: a layer of each of some variables, side by side."""

    group: Sequence[Variable]
    layer: int
    source: naming.TensorSlice


class AdapterExport:
    """The two files of an adapter. Every host makes one, and the first writes it.

    Args:
        read: Gives the named variables, each kernel with its adapter merged into it.
    """

    def __init__(
        self,
        lora: LoRA,
        model: Model,
        family: Family,
        variables: Sequence[Variable],
        vocab_size: int,
        read: ReadToHost,
    ) -> None:
        self._lora, self._family = lora, family
        self._labels = getattr(model, "labels", None) or ()
        self._task_type = next(
            (x for cls, x in _TASK_TYPES.items() if isinstance(model, cls)), None
        )
        base = [variable for variable in variables if not lora.adds(variable.name)]
        tensors = _their_tensors(family, base, has_copies=not isinstance(model, Classifier))
        self._whole = _outermost(
            module for name, tensor in tensors.items() for module in _modules_to_save(name, tensor)
        )
        whole = {name: x for name, x in tensors.items() if _is_within(name, self._whole)}
        factors = [variable.name for variable in variables if lora.adds(variable.name)]
        weights = read([*factors, *sorted({v.name for x in whole.values() for v in x.group})])

        self._tensors: dict[str, np.ndarray] = {}
        self._ranks: dict[str, int] = {}  # Of each adapted module.
        for name, (group, layer, source) in tensors.items():
            if name in whole:
                layers = [_layer(variable, weights[variable.name], layer) for variable in group]
                self._tensors[name] = naming.their_tensor(group, layers, source, vocab_size)
            elif any(weights.keys() & lora.beside(variable.name) for variable in group):
                module = name.removesuffix(".weight")
                a, b = _fused_factors(group, layer, weights, lora)
                self._tensors |= {f"{module}.lora_A.weight": a.T, f"{module}.lora_B.weight": b.T}
                self._ranks[module] = len(b)

    @property
    def adapts_a_module(self) -> bool:
        """False if every adapted module is saved whole. PEFT refuses such an adapter."""
        return bool(self._ranks)

    def write(self, folder: epath.Path, base: str | None) -> None:
        """`base` is the folder or the hub's `model[@revision]` that has the frozen weights."""
        lora, revision = self._lora, ""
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
            "target_modules": sorted(self._ranks),
            "rank_pattern": fused,
            "alpha_pattern": {module: lora.scale * rank for module, rank in fused.items()},
            "modules_to_save": self._whole or None,
            # GPT-2's layers keep their kernels as ours do.
            "fan_in_fan_out": self._family.model_type == "gpt2",
        }
        named = {PREFIX + x: np.array(y, np.float32, order="C") for x, y in self._tensors.items()}
        folder.mkdir(exist_ok=True)
        (folder / ADAPTER_WEIGHTS_FILE).write_bytes(safetensors.numpy.save(named))
        (folder / ADAPTER_CONFIG_FILE).write_text(json.dumps(config, indent=2))
        if self._labels:
            (folder / LABELS_FILE).write_text(json.dumps(dict(enumerate(map(str, self._labels)))))


def _their_tensors(
    family: Family, base: Sequence[Variable], has_copies: bool
) -> dict[str, _Tensor]:
    """Every tensor of their model by its name, with those that are tied to another."""
    slices = naming.tensor_slices(family, base)
    tensors = {
        source.tensor: _Tensor(group, layer, source)
        for group in naming.fused_groups(base, slices)
        for layer, source in enumerate(slices[group[0].name])
    }
    copies = dict(family.copies) if has_copies else {}
    if any(weight.theirs == OUTPUT_TABLE for weight in family.weights):
        copies[OUTPUT_TABLE] = slices["embedding"][0].tensor
    return {copy: tensors[original] for copy, original in copies.items()} | tensors


def _modules_to_save(name: str, tensor: _Tensor) -> list[str]:
    if (top := name.partition(".")[0]) in _HEADS:
        return [top]
    is_trained = not all(variable.is_frozen for variable in tensor.group)
    return [name.rpartition(".")[0]] if is_trained else []


def _outermost(modules: Iterable[str]) -> list[str]:
    distinct = sorted(set(modules))
    return [module for module in distinct if not _is_within(module, distinct)]


def _is_within(name: str, modules: Sequence[str]) -> bool:
    return name.startswith(tuple(f"{module}." for module in modules))


def _fused_factors(
    group: Sequence[Variable], layer: int, trained: Mapping[str, np.ndarray], lora: LoRA
) -> tuple[np.ndarray, np.ndarray]:
    """One layer's factors, `[inputs, ranks]` and `[ranks, outputs]`, for kernels side by side."""
    all_a, all_b, rank = [], [], lora.rank
    for part, kernel in enumerate(group):
        if trained.keys() & lora.beside(kernel.name):
            a, b = (_layer(kernel, trained[name], layer) for name in lora.beside(kernel.name))
            all_a.append(a.reshape(-1, rank))
            # Zeros for the outputs of the other kernels.
            all_b.append(np.kron(np.eye(len(group))[part], b.reshape(rank, -1)))
    return np.concatenate(all_a, axis=1), np.concatenate(all_b)


def _layer(variable: Variable, weights: np.ndarray, number: int) -> np.ndarray:
    return weights[np.unravel_index(number, naming.stack_of(variable).sizes)]
