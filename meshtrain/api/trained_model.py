"""A model with its weights on the devices, as `mt.load` gives it."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gin
import jax
import numpy as np

from meshtrain.api.calls import as_the_command
from meshtrain.data.files.conversations import as_messages, conversation_of
from meshtrain.data.files.formats import SECOND_INPUTS, Example
from meshtrain.data.findings import count_row
from meshtrain.data.rows.packing import token_features
from meshtrain.language.errors import UserError
from meshtrain.models import Classifier, EncoderDecoder
from meshtrain.models.text.text_model import TextModel
from meshtrain.training.inference.batches import Inference
from meshtrain.training.inference.prediction import Scorer, predictions
from meshtrain.training.inference.row_files import check_fits, example_for
from meshtrain.training.run.run import Run


class TrainedModel:
    """Predicts, scores and gives logits. Each new size of input is compiled once.

    Attributes:
        step: The step of its checkpoint, or 0 for a public one.
        variables: Its weights by name, sharded over the devices. A stack's layers are one array.
    """

    def __init__(
        self, run: Run, step: int, variables: dict[str, jax.Array], config_text: str
    ) -> None:
        self.step, self.variables = step, variables
        self._run, self._config_text = run, config_text

    def predict(self, inputs: Sequence[Any]) -> list[Any]:
        """A prediction for each input, as `--mode=predict` gives it.

        An input is a text, a pair of texts for a classifier, or a conversation's list of messages.
        A conversation with tools is a dict of `messages` and `tools`.
        For a model of arrays, it is a dict of its features.
        """
        with self._in_its_config():
            rows = self._rows(inputs)
            prompts = self._examples(rows, with_targets=False)
            return list(predictions(self._run, self.variables, rows, prompts))

    def score(self, inputs: Sequence[Any], targets: Sequence[Any] | None = None) -> list[float]:
        """The log-likelihood of each target after its input. Conversations need no targets."""
        with self._in_its_config():
            rows = self._rows(inputs)
            if targets is not None:
                if isinstance(targets, str) or len(targets) != len(rows):
                    raise UserError(f"give a list of {len(rows)} target(s), one for each input")
                rows = [x | {"targets": str(y)} for x, y in zip(rows, targets, strict=True)]
            if any("inputs" in row and "targets" not in row for row in rows):
                raise UserError("score takes a list of inputs, and a list of their targets")
            examples = self._examples(rows, with_targets=True)
            return list(Scorer(self._run, examples)(self.variables)) if rows else []

    def logits(
        self, ids: Sequence[Sequence[int]], targets: Sequence[Sequence[int]] | None = None
    ) -> np.ndarray:
        """The float32 logits after each token, as `[rows, length, vocab]`.

        No special token is added. A row that is shorter than the longest is followed by zeros.
        A classifier gives `[rows, classes]`.

        Args:
            targets: For an encoder-decoder, whose encoder reads `ids`: the tokens to predict.
        """
        run, model = self._run, self._run.model
        if not isinstance(model, TextModel) or not run.corpus.token_ids:
            raise UserError(
                f"logits is for the shipped models of text, and {type(model).__name__} is not one. "
                "Use predict or score, which call its own methods of those names."
            )
        if (targets is not None) != isinstance(model, EncoderDecoder):
            raise UserError("logits takes `targets` for an encoder-decoder, and for no other model")
        if not len(ids) or any(
            np.ndim(row) != 1 or not len(row) for row in [*ids, *(targets or ())]
        ):
            raise UserError("logits takes a list of rows of ids, as in [[5, 17, 3]]")

        first, *others = token_features(run.features)
        seconds = [[]] * len(ids) if targets is None else targets
        examples = [
            {first: row, **dict.fromkeys(others, second)}
            for row, second in zip(ids, seconds, strict=True)
        ]
        with self._in_its_config():
            for example in examples:
                check_fits(example, run.features)
            inference = Inference(
                run, "logits", lambda x, _: model.all_logits(x), examples, run.features
            )
            logits = np.stack(list(inference.rows(self.variables)))
        if isinstance(model, Classifier):
            return logits
        lengths = np.array([len(row) for row in (ids if targets is None else targets)])
        is_real = np.arange(lengths.max()) < lengths[:, None]
        return logits[:, : lengths.max(), : run.corpus.token_ids.size] * is_real[..., None]

    @contextlib.contextmanager
    def _in_its_config(self) -> Iterator[None]:
        """A user's model may call functions that gin configures, as it builds a graph."""
        with as_the_command():
            gin.parse_config(self._config_text)
            yield

    def _rows(self, inputs: Sequence[Any]) -> list[Example]:
        if isinstance(inputs, str | Mapping):
            raise UserError("give a list of inputs, even if there is only one")
        return [_row(value, has_text=bool(self._run.experiment.data.objective)) for value in inputs]

    def _examples(self, rows: Sequence[Example], with_targets: bool) -> list[Example]:
        prefix, examples = getattr(self._run.experiment.data.files, "inputs_prefix", ""), []
        with self._run.corpus.reading("the inputs"):
            for index, row in enumerate(rows):
                count_row()
                if prefix and "inputs" in row:
                    row = row | {"inputs": prefix + row["inputs"]}
                examples.append(example_for(self._run, row, with_targets, f"input {index}"))
        return examples


def _row(value: Any, has_text: bool) -> Example:
    """One input as a row of a file would be."""
    if not has_text:
        if isinstance(value, Mapping):
            return {name: np.asarray(array) for name, array in value.items()}
        raise UserError("this model reads arrays, so each input is a dict of its features")
    if isinstance(value, str):
        return {"inputs": value}
    if isinstance(value, tuple | list) and [type(x) for x in value] == [str, str]:
        return {"inputs": value[0], SECOND_INPUTS: value[1]}
    columns = value if isinstance(value, Mapping) and "messages" in value else {"messages": value}
    messages = as_messages(copy.deepcopy(columns["messages"]))
    return {"messages": conversation_of(messages, columns).to_json()}
