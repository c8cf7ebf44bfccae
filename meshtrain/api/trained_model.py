"""A model with its weights on the devices, as `mt.load` gives it."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from meshtrain.api.calls import as_the_command
from meshtrain.cli.settings.config import in_config
from meshtrain.data import TextFiles
from meshtrain.data.corpus import Corpus
from meshtrain.data.files.conversations import as_messages, conversation_of, unlearned
from meshtrain.data.findings import count_row
from meshtrain.data.text.documents import ASSISTANT, Conversation, Example, Pair, Record
from meshtrain.language.errors import UserError
from meshtrain.language.features import token_features
from meshtrain.training.inference.batches import Inference
from meshtrain.training.inference.harness import Harness
from meshtrain.training.inference.prediction import predictions
from meshtrain.training.inference.row_files import check_fits, example_for
from meshtrain.training.inference.scoring import Scorer
from meshtrain.training.model.loaded import LoadedModel


class TrainedModel(Harness):
    """Predicts, scores and gives logits, and lm-eval takes it. Each size of input compiles once.

    Attributes:
        step: The step of its checkpoint, or 0 for a public one.
        variables: Its weights by name, sharded over the devices. A stack's layers are one array.
    """

    def __init__(
        self,
        model: LoadedModel,
        corpus: Corpus,
        step: int,
        variables: dict[str, jax.Array],
        config_text: str,
    ) -> None:
        super().__init__(model, variables, self._in_its_config)
        self.step, self._corpus, self._config_text = step, corpus, config_text

    def predict(self, inputs: Sequence[Any]) -> list[Any]:
        """A prediction for each input, as `--mode=predict` gives it.

        An input is a text, a pair of texts for a classifier, or a conversation's list of messages.
        A conversation with tools is a dict of `messages` and `tools`.
        For a model of arrays, it is a dict of its features. Each call draws new samples.
        """
        with self._in_its_config():
            rows = self._rows(inputs)
            prompts = self._examples(rows, with_targets=False)
            return list(predictions(self._model, self.variables, rows, prompts, next(self._calls)))

    def score(self, inputs: Sequence[Any], targets: Sequence[Any] | None = None) -> list[float]:
        """The log-likelihood of each target after its input.

        A conversation's target is its next reply. With no targets, its own replies are scored.
        """
        with self._in_its_config():
            rows = self._rows(inputs)
            if targets is not None:
                if isinstance(targets, str) or len(targets) != len(rows):
                    raise UserError(f"give a list of {len(rows)} target(s), one for each input")
                rows = list(map(_with_target, rows, map(str, targets)))
            if any(isinstance(row, Pair) and row.targets is None for row in rows):
                raise UserError("score takes a list of inputs, and a list of their targets")
            examples = self._examples(rows, with_targets=True)
            scores = Scorer(self._model, examples)(self.variables) if rows else ()
            return [row["score"] for row in scores]

    def logits(
        self, ids: Sequence[Sequence[int]], targets: Sequence[Sequence[int]] | None = None
    ) -> np.ndarray:
        """The float32 logits after each token, as `[rows, length, vocab]`.

        No special token is added. A row that is shorter than the longest is followed by zeros.
        A classifier gives `[rows, classes]`.

        Args:
            targets: For an encoder-decoder, whose encoder reads `ids`: the tokens to predict.
        """
        model, token_ids = self._model.definition.model, self._model.encoder.token_ids
        features = model.features()
        if not token_ids:
            raise UserError(f"logits takes ids, and {type(model).__name__} reads none")
        first, *others = token_features(features)
        if (targets is not None) != any(token_features(features)[x].holds_words for x in others):
            raise UserError("logits takes `targets` for an encoder-decoder, and for no other model")
        if not len(ids) or any(
            np.ndim(row) != 1 or not len(row) for row in [*ids, *(targets or ())]
        ):
            raise UserError("logits takes a list of rows of ids, as in [[5, 17, 3]]")

        seconds = [[]] * len(ids) if targets is None else targets
        examples = [
            {first: row, **dict.fromkeys(others, second)}
            for row, second in zip(ids, seconds, strict=True)
        ]
        with self._in_its_config():
            for example in examples:
                check_fits(example, features)
            inference = Inference(
                self._model, "logits", lambda x, _: model.logits(x), examples, features
            )
            logits = np.stack(list(inference.rows(self.variables)))
        if logits.ndim == 2:  # A classifier's.
            return logits
        lengths = np.array([len(row) for row in (ids if targets is None else targets)])
        is_real = np.arange(lengths.max()) < lengths[:, None]
        return logits[:, : lengths.max(), : token_ids.size] * is_real[..., None]

    @contextlib.contextmanager
    def _in_its_config(self) -> Iterator[None]:
        with as_the_command(), in_config(self._config_text):
            yield

    def _rows(self, inputs: Sequence[Any]) -> list[Record]:
        if isinstance(inputs, str | Mapping):
            raise UserError("give a list of inputs, even if there is only one")
        has_text = bool(self._model.encoder.objective)
        return [_record(value, has_text, f"input {index}") for index, value in enumerate(inputs)]

    def _examples(self, rows: Sequence[Record], with_targets: bool) -> list[Example]:
        files, definition, examples = self._corpus.data.files, self._model.definition, []
        with self._corpus.reading("the inputs"):
            for index, row in enumerate(rows):
                count_row()
                if isinstance(files, TextFiles) and isinstance(row, Pair):
                    row = files.prefixed(row)
                examples.append(example_for(definition, row, with_targets, f"input {index}"))
        return examples


def _with_target(row: Record, target: str) -> Record:
    if isinstance(row, Pair):
        return row._replace(targets=target)
    if isinstance(row, Conversation):
        reply = {"role": ASSISTANT, "content": target}
        return row._replace(messages=[*unlearned(row.messages), reply])
    raise UserError("this model reads arrays, so each input holds its own targets")


def _record(value: Any, has_text: bool, place: str) -> Record:
    """One input as a row of a file would be."""
    if not has_text:
        if isinstance(value, Mapping):
            return {name: np.asarray(array) for name, array in value.items()}
        raise UserError("this model reads arrays, so each input is a dict of its features")
    if isinstance(value, str):
        return Pair(value)
    if isinstance(value, tuple | list) and [type(x) for x in value] == [str, str]:
        return Pair(value[0], second_inputs=value[1])
    columns = value if isinstance(value, Mapping) and "messages" in value else {"messages": value}
    return conversation_of(as_messages(copy.deepcopy(columns["messages"])), columns, place)
