"""Direct preference optimisation (Rafailov et al., 2023), with TRL's columns and defaults.

A pair has the same segment in the features `chosen` and `rejected`, so pairs pack. The two rows are
put end to end, and each model makes one pass. Then, for each side of each pair:

    log ratio = log p(completion | prompt) - log p_reference(completion | prompt)
    loss      = -log sigmoid(beta * (chosen log ratio - rejected log ratio))
"""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, NamedTuple

import gin
from pydantic import Field, PositiveFloat

from meshtrain import language as mt
from meshtrain.data import Data
from meshtrain.data.files.post_training import PreferenceFiles
from meshtrain.data.text.documents import SIDES
from meshtrain.language import Dimension, Tensor
from meshtrain.language.features import Features
from meshtrain.methods.interface import Method
from meshtrain.methods.rollouts import as_language_model
from meshtrain.models import Batch, Model
from meshtrain.models.interface import Tokens
from meshtrain.paths.names import ModelName


class Side(NamedTuple):
    """Sums over the chosen completions, or over the rejected. Each is `[batch, pairs]`."""

    log_prob: Tensor
    log_ratio: Tensor
    tokens: Tensor  # It is 0 where a row has no such pair.

    @property
    def mean_log_ratio(self) -> Tensor:
        return self.log_ratio / mt.maximum(self.tokens, 1)


class PreferenceLoss(abc.ABC):
    """One term of DPO's loss."""

    @abc.abstractmethod
    def add(self, chosen: Side, rejected: Side, beta: float) -> None:
        """Calls `add_loss`."""


@gin.register
@dataclasses.dataclass(frozen=True)
class SigmoidLoss(PreferenceLoss):
    """DPO's own loss.

    Args:
        length_normalized: Divides each log ratio by its completion's tokens.
    """

    length_normalized: bool = False

    def add(self, chosen: Side, rejected: Side, beta: float) -> None:
        margin = chosen.log_ratio - rejected.log_ratio
        if self.length_normalized:
            margin = chosen.mean_log_ratio - rejected.mean_log_ratio
        mt.add_loss("sigmoid", mt.softplus(-beta * margin), chosen.tokens > 0)


@gin.register
@dataclasses.dataclass(frozen=True)
class IPOLoss(PreferenceLoss):
    """IPO (Azar et al., 2023) draws the margin a token to `1 / (2 * beta)`. It has no fields."""

    def add(self, chosen: Side, rejected: Side, beta: float) -> None:
        margin = chosen.mean_log_ratio - rejected.mean_log_ratio
        mt.add_loss("ipo", mt.square(margin - 1 / (2 * beta)), chosen.tokens > 0)


@gin.register
@dataclasses.dataclass(frozen=True)
class SupervisedLoss(PreferenceLoss):
    """The cross-entropy of the chosen tokens, to add to another loss.

    Args:
        weight: Multiplies it.
    """

    weight: PositiveFloat = 1.0

    def add(self, chosen: Side, rejected: Side, beta: float) -> None:
        cross_entropy = -chosen.log_prob / mt.maximum(chosen.tokens, 1)
        mt.add_loss("supervised", self.weight * cross_entropy, chosen.tokens)


@gin.register
@dataclasses.dataclass(frozen=True)
class DPO(Method):
    """Learns from pairs of a `chosen` and a `rejected` completion. It uses no dropout.

    Args:
        beta: The higher it is, the nearer the model stays to the reference.
        reference: A run, a folder or a hub name. With None it is the model as the run began.
        losses: The terms to add up: `SigmoidLoss`, `IPOLoss`, `SupervisedLoss` or your own.
    """

    learning_rate: ClassVar[float] = 1e-6

    beta: PositiveFloat = 0.1
    reference: ModelName | None = None
    losses: Annotated[Sequence[PreferenceLoss], Field(min_length=1)] = (SigmoidLoss(),)

    def data(self, data: Data) -> Data:
        return dataclasses.replace(data, files=PreferenceFiles.like(data.files))

    def features(self, model: Model) -> Features:
        return dict.fromkeys(SIDES, as_language_model(model, "DPO").features()["targets"])

    def frozen_models(self) -> dict[str, str | None]:
        return {"reference": self.reference}

    def loss(self, model: Any, batch: Batch, **frozen: Any) -> None:
        length = batch.tokens("chosen").length
        if batch.training:
            for each in model, frozen["reference"]:
                each.decoder.check_length(length.size, "the length in TASK_FEATURE_LENGTHS")
        pairs = Dimension("pairs", length.size)
        both = _end_to_end(batch, pairs).for_inference(batch.vocabulary)
        ours, theirs = model.token_scores(both), frozen["reference"].token_scores(both)
        by_token = ours.log_probs, ours.log_probs - theirs.log_probs, mt.ones_like(ours.log_probs)

        def side(first_segment: int) -> Side:
            is_of_pair = mt.equal(ours.segments, mt.range(pairs) + first_segment)
            return Side(*(mt.reduce_sum(mt.where(is_of_pair, x, 0), "length") for x in by_token))

        chosen, rejected = side(1), side(1 + pairs.size)
        for term in self.losses:
            term.add(chosen, rejected, self.beta)
        is_pair, margin = chosen.tokens > 0, self.beta * (chosen.log_ratio - rejected.log_ratio)
        mt.summary("accuracy", margin > 0, is_pair)
        mt.summary("margin", margin, is_pair)
        mt.summary("chosen_reward", self.beta * chosen.log_ratio, is_pair)


def _end_to_end(batch: Batch, pairs: Dimension) -> Batch:
    """Both sides as `targets`. The rejected ones' segments come after all the chosen ones'."""
    chosen, rejected = map(batch.tokens, SIDES)
    rejected = rejected._replace(
        segments=mt.where(rejected.real, rejected.segments + pairs.size, 0)
    )
    tokens = Tokens(*(mt.concat(both, "length") for both in zip(chosen, rejected, strict=True)))
    in_prefix = mt.concat([batch[f"{side}_in_prefix"] for side in SIDES], "length")
    return batch.with_tokens("targets", tokens, in_prefix)
