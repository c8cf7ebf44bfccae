"""Distillation: a student learns a teacher's distribution of each next token.

Both models give their last hidden states for the whole row. Their logits are made a chunk of the
row at a time, and each chunk's gradient is taken at once. So no full array of logits is ever held.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import gin
from pydantic import NonNegativeFloat, PositiveFloat

from meshtrain import language as mt
from meshtrain import layers
from meshtrain.language import Tensor, UserError
from meshtrain.layers.chunks import add_losses_in_chunks, in_chunks
from meshtrain.methods.interface import Method
from meshtrain.methods.rollouts import Rollouts, as_language_model
from meshtrain.models import Batch, Model
from meshtrain.models.text.generative import GenerativeModel
from meshtrain.models.text.heads import first_logits
from meshtrain.paths.names import ModelName


@gin.register
@dataclasses.dataclass(frozen=True)
class Distillation(Method):
    """Its loss is the mean, over the trained tokens, of KL(teacher, student).

    Args:
        teacher: A run, a folder or a hub name. It must have the student's tokenizer.
        temperature: Divides both models' logits.
        reverse: Takes KL(student, teacher), which favours the teacher's likeliest texts.
        on_policy: Trains on the student's own samples for the data's prompts.
        label_weight: Adds this much of the cross-entropy of the data's own tokens.
    """

    teacher: ModelName
    temperature: PositiveFloat = 1.0
    reverse: bool = False
    on_policy: bool = False
    label_weight: NonNegativeFloat = 0.0

    def __post_init__(self) -> None:
        if self.on_policy and self.label_weight:
            raise UserError("with ON_POLICY there are no labels, so set LABEL_WEIGHT = 0")

    def frozen_models(self) -> dict[str, str]:
        return {"teacher": self.teacher}

    def rollouts(self, model: Model) -> Rollouts | None:
        return Rollouts.of(as_language_model(model, "ON_POLICY")) if self.on_policy else None

    def loss(self, model: Model, batch: Batch, **frozen: Any) -> None:
        teacher = frozen["teacher"]
        both_write = isinstance(model, GenerativeModel) and hasattr(teacher, "teacher_forced")
        if not both_write or teacher.features().keys() != model.features().keys():
            raise UserError("a teacher and its student must both be decoders, or encoder-decoders")
        assert isinstance(model, GenerativeModel)
        if batch.training:
            length = batch.tokens("targets").length.size
            teacher.decoder.check_length(length, "for the teacher, the length of a row")
        without_dropout = batch.for_inference(batch.vocabulary)  # As the samples were drawn.
        hidden, labels, is_counted = model.teacher_forced(
            without_dropout if self.on_policy else batch
        )
        inputs = [hidden, teacher.teacher_forced(batch)[0], labels]
        terms = functools.partial(self._terms, model, teacher, batch)
        chunk = model.loss_chunk(labels.shape["length"], batch, is_held_often=True)
        if batch.training:
            add_losses_in_chunks(terms, inputs, is_counted, chunk)
            return
        for name, values in in_chunks(terms, inputs, chunk).items():
            (mt.summary if name == "cross_entropy" else mt.add_loss)(name, values, is_counted)

    def metrics(self, model: Model, means: Mapping[str, float]) -> dict[str, float]:
        return {} if self.on_policy else model.metrics({"loss": means["cross_entropy"]})

    def _terms(
        self, model: GenerativeModel, teacher: Any, batch: Batch, *chunk: Tensor
    ) -> dict[str, Tensor]:
        """Each is `[batch, length]`. An evaluation also gets the plain cross-entropy."""
        hidden, teachers_hidden, labels = chunk
        logits = model.head(hidden, batch)
        teachers = mt.stop_gradient(teacher.head(teachers_hidden, batch))
        # One table may have more spare rows than the other.
        size = min(batch.vocabulary.size, teacher.vocabulary.size)
        log_p, log_q = (
            mt.log_softmax(first_logits(x, size) / self.temperature, "vocab")
            for x in ((logits, teachers) if self.reverse else (teachers, logits))
        )
        terms = {"kl": mt.reduce_sum(mt.exp(log_p) * (log_p - log_q), "vocab")}
        cross_entropy = layers.softmax_cross_entropy_with_logits(logits, labels, "vocab")
        if self.label_weight:
            terms["labels"] = self.label_weight * cross_entropy
        return terms if batch.training else terms | {"cross_entropy": cross_entropy}
