"""Writes a model as a folder that transformers loads, with little of it in memory at a time.

The shapes alone say which tensor goes where in which file. So the hosts read one variable, gather
its layers one by one, and hand each to the host whose file it is in:

    query, layers 0 to 31 | key, layers 0 to 31 | value, layers 0 to 31 | ...
    file 1, on host 0         | file 2, on host 1          | file 3, on host 0 ...
"""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import numpy as np
from etils import epath

from meshtrain.data.text.chat import stop_ids
from meshtrain.data.text.vocabulary import Vocabulary
from meshtrain.language.errors import UserError, abridge
from meshtrain.language.graph import Variable
from meshtrain.models import Classifier, Model
from meshtrain.pretrained import naming
from meshtrain.pretrained.exchange import gathered_layer
from meshtrain.pretrained.family import Config
from meshtrain.pretrained.matching import kind_of, matching_family
from meshtrain.pretrained.reading import CONFIG_FILE, INDEX_FILE, WEIGHTS_FILE
from meshtrain.pretrained.tensor_files import TensorWriter, byte_count
from meshtrain.pretrained.tokenizer_export import padding_id, tokenizer_files

MAX_FILE_BYTES = 4 * 10**9

Tensors = dict[str, jax.ShapeDtypeStruct]  # By their name, in the order in which they are written.
ReadVariables = Callable[[Sequence[str]], Mapping[str, jax.Array]]


class Export:
    """The files of a model. Making one refuses a model that would lose a setting or a variable.

    Every host calls `write_weights`. Once all have finished, one calls `write_description`.
    """

    def __init__(
        self, model: Model, variables: Sequence[Variable], vocabulary: Vocabulary, vocab_size: int
    ) -> None:
        # A tokenizer that came with a public checkpoint has that one's config beside it.
        first_type = json.loads(vocabulary.files().get(CONFIG_FILE, b"{}")).get("model_type")
        family, family_config = matching_family(model, vocab_size, preferred=first_type)
        self._slices = naming.tensor_slices(family, variables)
        if unmatched := [v.name for v in variables if v.name not in self._slices]:
            raise UserError(
                f"transformers has no class for this model. The nearest is {family.model_type}, "
                f"which has no tensor for {abridge(unmatched)}."
            )
        self.family, self._vocab_size = family, vocab_size
        self._groups = naming.fused_groups(variables, self._slices)
        self._tokenizer = tokenizer_files(vocabulary, family.model_type)
        self.architecture = family.architectures[kind_of(type(model))]
        self._config = {
            "architectures": [self.architecture],
            **dict.fromkeys(["dtype", "torch_dtype"], str(variables[0].dtype.master)),
            "pad_token_id": padding_id(self._tokenizer),
            **_token_and_label_config(model, vocabulary),
            **family_config,
        }
        self.weight_files = _in_files(dict(self._tensors()))

    def write_weights(self, folder: epath.Path, read: ReadVariables) -> None:
        """Writes this host's files, or on a failure removes them.

        Args:
            read: Puts the named variables on the devices.
        """
        own_files = list(self.weight_files)[jax.process_index() :: jax.process_count()]
        gathered = (tensor for group in self._groups for tensor in self._layers(group, read))
        try:
            with contextlib.closing(TensorWriter()) as writer:
                for file, tensors in self.weight_files.items():
                    if file in own_files:
                        writer.begin_file(folder / file, tensors)
                    for group, layers in itertools.islice(gathered, len(tensors)):
                        if file in own_files:
                            writer.write(self._their_tensor(group, layers))
        except Exception:
            with contextlib.suppress(Exception):  # The first failure is the one to report.
                for file in own_files:
                    (folder / file).unlink(missing_ok=True)
            raise

    def write_description(self, folder: epath.Path) -> None:
        """Writes the other files. The config is last, so that an export cut short cannot load."""
        self.write_tokenizer(folder)
        if len(self.weight_files) > 1:
            (folder / INDEX_FILE).write_text(json.dumps(self._index(), indent=2))
        (folder / CONFIG_FILE).write_bytes(json.dumps(self._config, indent=2).encode())

    def write_tokenizer(self, folder: epath.Path) -> None:
        for name in self._tokenizer.keys() - {CONFIG_FILE}:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(self._tokenizer[name])

    def _tensors(self) -> Iterator[tuple[str, jax.ShapeDtypeStruct]]:
        for variable, *_ in self._groups:
            for target in self._slices[variable.name]:
                shape = naming.their_shape(variable, target, self._vocab_size)
                yield target.tensor, jax.ShapeDtypeStruct(shape, variable.dtype.master)

    def _layers(
        self, group: Sequence[Variable], read: ReadVariables
    ) -> Iterator[tuple[Sequence[Variable], list[jax.Array]]]:
        """For each of the group's tensors, the group and that layer of each of its variables."""
        values = read([variable.name for variable in group])
        stack = naming.stack_of(group[0])
        for number in range(stack.size):
            layers = [gathered_layer(values[v.name], len(stack), number) for v in group]
            # Or a host with nothing to write would run ahead, and fill its devices with layers.
            yield group, jax.block_until_ready(layers)

    def _their_tensor(self, group: Sequence[Variable], layers: Sequence[jax.Array]) -> np.ndarray:
        source, on_host = self._slices[group[0].name][0], list(map(np.asarray, layers))
        tensor = naming.their_tensor(group, on_host, source, self._vocab_size)
        return np.ascontiguousarray(tensor, group[0].dtype.master)

    def _index(self) -> Config:
        files = self.weight_files
        total_size = sum(byte_count(x) for tensors in files.values() for x in tensors.values())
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
        if byte_count(tensor) > room:
            files.append({})
            room = MAX_FILE_BYTES
        files[-1][name] = tensor
        room -= byte_count(tensor)
    if len(files) == 1:
        return {WEIGHTS_FILE: tensors}
    return {f"model-{n:05}-of-{len(files):05}.safetensors": x for n, x in enumerate(files, 1)}
