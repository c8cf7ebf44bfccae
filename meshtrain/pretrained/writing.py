"""Writes a model as a folder that transformers loads, with little of it in memory at a time.

The shapes alone say which tensor goes where in which file. So the hosts read one variable, gather
its layers one by one, and hand each to the host whose file it is in:

    query, layers 0 to 31 | key, layers 0 to 31 | value, layers 0 to 31 | ...
    file 1, on host 0         | file 2, on host 1          | file 3, on host 0 ...

A language model's original may have more than we train, such as a vision tower or multi-token
heads. Those tensors are copied, and the export then has the original's names and config.
"""

import contextlib
import functools
import itertools
import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import numpy as np
from etils import epath

from meshtrain.data.text.chat import stop_ids
from meshtrain.data.text.vocabulary import Vocabulary
from meshtrain.language.errors import UserError, abridge
from meshtrain.language.graph import Variable
from meshtrain.models import Classifier, Model
from meshtrain.pretrained import multimodal, naming
from meshtrain.pretrained.exchange import gathered_layer
from meshtrain.pretrained.family import Config
from meshtrain.pretrained.matching import describes, kind_of, matching_family
from meshtrain.pretrained.reading import CONFIG_FILE, INDEX_FILE, WEIGHTS_FILE, PublicCheckpoint
from meshtrain.pretrained.tensor_files import Entry, PublicTensor, TensorWriter
from meshtrain.pretrained.tokenizer_export import padding_id, tokenizer_files

MAX_FILE_BYTES = 4 * 10**9

logger = logging.getLogger(__name__)

Tensors = dict[str, Entry]  # By their name, in the order in which they are written.
ReadVariables = Callable[[Sequence[str]], Mapping[str, jax.Array]]


class Export:
    """The files of a model. Making one refuses a model that would lose a setting or a variable.

    Every host calls `write_weights`. Once all have finished, one calls `write_description`.

    Args:
        original: The public checkpoint that a language model's weights began as.
    """

    def __init__(
        self,
        model: Model,
        variables: Sequence[Variable],
        vocabulary: Vocabulary,
        vocab_size: int,
        original: PublicCheckpoint | None = None,
    ) -> None:
        # A tokenizer that came with a public checkpoint has that one's config beside it.
        first_config = json.loads(vocabulary.files().get(CONFIG_FILE, b"{}"))
        first_type = multimodal.text_config(first_config, True).get("model_type")
        family, family_config = matching_family(model, vocab_size, preferred=first_type)
        self.family, self._vocab_size = family, vocab_size
        self._tokenizer = tokenizer_files(vocabulary, family.model_type)
        self._matches = naming.matches(family, variables)
        matched = {variable.name for match in self._matches for variable in match.variables}
        if unmatched := [v.name for v in variables if v.name not in matched]:
            raise UserError(
                f"transformers has no class for this model. The nearest is {family.model_type}, "
                f"which has no tensor for {abridge(unmatched)}."
            )
        own_config = {
            **dict.fromkeys(["dtype", "torch_dtype"], str(variables[0].dtype.master)),
            "pad_token_id": padding_id(self._tokenizer),
            **_token_and_label_config(model, vocabulary),
        }
        architectures = {"architectures": [family.architectures[kind_of(type(model))]]}
        self._config = {**architectures, **own_config, **family_config}

        self._original: PublicCheckpoint | None = None
        self._copied: list[PublicTensor] = []
        if original:
            self._take_the_rest_of(original, variables, own_config, family_config)
        self.text_module = multimodal.text_module(first_config)
        if multimodal.is_multimodal(first_config) and not self._original:
            logger.warning(
                "The export has only the text model. It would also have the rest of PRETRAINED, if "
                "that could be read and had the same sizes."
            )
        self._entries = dict(self._tensors())
        self.weight_files = _in_files(self._entries)

    def _take_the_rest_of(
        self,
        original: PublicCheckpoint,
        variables: Sequence[Variable],
        own_config: Config,
        family_config: Config,
    ) -> None:
        if original.family is not self.family or not describes(family_config, original):
            return
        self._copied = original.unused(variables)
        if self._copied or multimodal.is_multimodal(original.whole_config):
            self._original = original
            self._matches = naming.matches(self.family, variables, prefers=original.has)
            changes = {key: value for key, value in own_config.items() if value is not None}
            changes |= {key: family_config[key] for key in ("tie_word_embeddings", "vocab_size")}
            if not multimodal.is_multimodal(original.whole_config):
                changes["architectures"] = self._config["architectures"]
            self._config = multimodal.with_text_settings(original.whole_config, changes)
            self._config.pop("auto_map", None)  # It names code that is not copied.

    @property
    def architecture(self) -> str:
        return str((self._config.get("architectures") or [self.family.model_type])[0])

    def write_weights(self, folder: epath.Path, read: ReadVariables) -> None:
        """Writes this host's files, or on a failure removes them.

        Args:
            read: Puts the named variables on the devices.
        """
        own_files = list(self.weight_files)[jax.process_index() :: jax.process_count()]
        parts = itertools.groupby(self._parts(read), key=lambda part: part[0])
        try:
            with contextlib.closing(TensorWriter()) as writer:
                for file, tensors in self.weight_files.items():
                    if file in own_files:
                        writer.begin_file(folder / file, tensors)
                    for _, of_tensor in itertools.islice(parts, len(tensors)):
                        for _, on_host in of_tensor:
                            if file in own_files:
                                writer.write(on_host())
        except Exception:
            with contextlib.suppress(Exception):  # The first failure is the one to report.
                for file in own_files:
                    (folder / file).unlink(missing_ok=True)
            raise

    def write_description(self, folder: epath.Path) -> None:
        """Writes the other files. The config is last, so that an export cut short cannot load."""
        self.write_tokenizer(folder)
        for name in multimodal.PROCESSOR_FILES:
            if self._original and (path := self._original.folder / name).exists():
                (folder / name).write_bytes(path.read_bytes())
        if len(self.weight_files) > 1:
            (folder / INDEX_FILE).write_text(json.dumps(self._index(), indent=2))
        (folder / CONFIG_FILE).write_bytes(json.dumps(self._config, indent=2).encode())

    def write_tokenizer(self, folder: epath.Path) -> None:
        for name in self._tokenizer.keys() - {CONFIG_FILE}:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(self._tokenizer[name])

    def _name(self, tensor: str) -> str:
        name, _ = naming.unindexed(tensor)
        return self._original.spelling(name) if self._original else name

    def _tensors(self) -> Iterator[tuple[str, Entry]]:
        for match in self._matches:
            shape, dtype = match.their_shape(self._vocab_size), match.variables[0].dtype.master
            if match.weight.theirs.endswith("]"):
                shape.insert(0, naming.stack_of(match.variables[0])[-1].size)
            yield from ((self._name(name), Entry.of(shape, dtype)) for name in match.tensors)
        for x in self._copied:
            yield x.name, x.entry

    def _parts(self, read: ReadVariables) -> Iterator[tuple[str, Callable[[], np.ndarray]]]:
        """Each tensor or stacked expert in turn: its tensor's name, and what brings it here."""
        for match in self._matches:
            values = read([variable.name for variable in match.variables])
            rank = len(naming.stack_of(match.variables[0]))
            for number, name in enumerate(match.tensors):
                layers = [gathered_layer(values[v.name], rank, number) for v in match.variables]
                # Or a host with nothing to write would run ahead, and fill its devices with layers.
                jax.block_until_ready(layers)
                yield self._name(name), functools.partial(self._their_tensor, match, layers)
            del values
        for x in self._copied:
            yield x.name, x.read_bytes().view

    def _their_tensor(self, match: naming.Match, layers: Sequence[jax.Array]) -> np.ndarray:
        tensor = match.to_theirs(list(map(np.asarray, layers)), self._vocab_size)
        return np.ascontiguousarray(tensor, match.variables[0].dtype.master)

    def _index(self) -> Config:
        files = self.weight_files
        total_size = sum(entry.byte_count for entry in self._entries.values())
        file_of_tensor = {name: file for file, tensors in files.items() for name in tensors}
        return {"metadata": {"total_size": total_size}, "weight_map": file_of_tensor}


def _token_and_label_config(model: Model, vocabulary: Vocabulary) -> Config:
    stops = stop_ids(vocabulary)
    config: dict[str, object] = {
        "bos_token_id": vocabulary.token_ids.bos,
        "eos_token_id": list(stops) if len(stops) > 1 else next(iter(stops), None),
    }
    if isinstance(model, Classifier):
        labels = model.labels or ["LABEL_0"]
        config["problem_type"] = "single_label_classification" if model.labels else "regression"
        config["id2label"] = {index: str(label) for index, label in enumerate(labels)}
        config["label2id"] = {str(label): index for index, label in enumerate(labels)}
    return config


def _in_files(tensors: Tensors) -> dict[str, Tensors]:
    """Cuts the tensors into files of `MAX_FILE_BYTES`, named as transformers names them."""
    files: list[Tensors] = []
    room = 0
    for name, tensor in tensors.items():
        if not files or tensor.byte_count > room:
            files.append({})
            room = MAX_FILE_BYTES
        files[-1][name] = tensor
        room -= tensor.byte_count
    if len(files) == 1:
        return {WEIGHTS_FILE: tensors}
    return {f"model-{n:05}-of-{len(files):05}.safetensors": x for n, x in enumerate(files, 1)}
