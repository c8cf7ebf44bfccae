"""Group relative policy optimisation (Shao et al., 2024), with TRL's rewards and defaults.

Each prompt gets a group of samples. For each token of a sample:

    advantage = (reward - its group's mean) / (its group's deviation + 1e-4)
    ratio     = p(token) / p(token) when it was sampled
    loss      = -min(ratio * advantage, clip(ratio) * advantage) + beta * KL(model, reference)

With one step for each batch the ratio is 1, and only its gradient matters.
"""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import gin
import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from meshtrain import language as mt
from meshtrain.language import Dimension, Feature, UserError
from meshtrain.language.features import Features
from meshtrain.methods.interface import HostBatch, Method
from meshtrain.methods.rewards import Reward, reward_names, scores
from meshtrain.methods.rollouts import Completion, Rollouts, as_language_model
from meshtrain.models import Batch, Model
from meshtrain.models.text.generative import TokenScores
from meshtrain.paths.names import ModelName

_SAMPLES_SHOWN = 2

logger = logging.getLogger(__name__)


@gin.register
@dataclasses.dataclass(frozen=True)
class GRPO(Method):
    """Learns from rewards for its own samples. It uses no dropout. The fields are named as TRL's.

    Args:
        rewards: Functions that score completions, as in `[@my_reward]`.
        reward_weights: A weight for each. By default they are simply added.
        beta: The weight of the KL term. With 0 there is no reference model.
        reference: A run, a folder or a hub name. With None it is the model as the run began.
        num_iterations: The steps on each batch of samples.
        epsilon: From the second of those on, a ratio is clipped to within this of 1.
        epsilon_high: In place of `epsilon`, for the upper bound.
        scale_rewards: Divides an advantage by the deviation of its 'group' or the 'batch', or not.
        loss_type: The loss is the mean over all tokens ('dapo'), the mean of each completion's
            mean ('grpo'), or the sum over a constant: the most tokens there could be ('dr_grpo').
        mask_truncated_completions: Leaves out of the loss a completion that was cut short.
    """

    learning_rate: ClassVar[float] = 1e-6

    rewards: Annotated[Sequence[Reward], Field(min_length=1)]
    reward_weights: Sequence[float] | None = None
    beta: NonNegativeFloat = 0.0
    reference: ModelName | None = None
    num_iterations: PositiveInt = 1
    epsilon: PositiveFloat = 0.2
    epsilon_high: PositiveFloat | None = None
    scale_rewards: Literal["group", "batch", "none"] = "group"
    loss_type: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    mask_truncated_completions: bool = False

    def __post_init__(self) -> None:
        if not all(map(callable, self.rewards)):
            raise UserError("REWARDS takes functions, as in [@my_reward], with no () after a name")
        if self.reward_weights is not None and len(self.reward_weights) != len(self.rewards):
            raise UserError(f"REWARD_WEIGHTS needs one for each of the {len(self.rewards)} REWARDS")
        if self.reference and not self.beta:
            raise UserError("REFERENCE_MODEL is for the KL term, so set BETA above 0")
        if self.num_iterations == 1 and (self.epsilon_high or self.epsilon != GRPO.epsilon):
            raise UserError("with one step for each batch nothing is clipped; raise NUM_ITERATIONS")

    def frozen_models(self) -> dict[str, str | None]:
        return {"reference": self.reference} if self.beta else {}

    def rollouts(self, model: Model) -> Rollouts:
        rollouts = Rollouts.of(as_language_model(model, "GRPO"), self.num_iterations)
        if rollouts.decoding.num_samples < 2:
            raise UserError("GRPO compares the samples of a prompt, so set NUM_SAMPLES above 1")
        return rollouts

    def added_features(self, model: Model) -> Features:
        length, rewards = self.rollouts(model).length, Dimension("rewards", 1 + len(self.rewards))
        names = ["advantage", "completion_length", "cut_short", "no_signal"]
        names += ["old_log_probs"] * (self.num_iterations > 1)
        return {"rewards": Feature([length, rewards]), **dict.fromkeys(names, Feature(length))}

    def prepare(self, model: Model, batch: HostBatch) -> dict[str, np.ndarray]:
        completions, group = batch.completions, self.rollouts(model).decoding.num_samples
        found = batch.on_first_host(lambda: scores(self.rewards, completions, batch.step))
        each = np.ma.masked_invalid(np.array(found, float))  # [rewards, rows]. None is masked.
        total = (each.T * np.array(self.reward_weights or 1.0)).sum(1)
        by_group = total.reshape(-1, group)
        has_signal = (by_group.max(1) > by_group.min(1)).filled(False)[:, None]
        advantages = (by_group - by_group.mean(1)[:, None]) * has_signal
        if self.scale_rewards != "none":
            axis = 1 if self.scale_rewards == "group" else None
            advantages /= np.ma.filled(by_group.std(axis, ddof=1, keepdims=True), 0) + 1e-4
        if batch.is_logged:
            _show(completions, total.filled(np.nan))
        by_completion = {
            "advantage": advantages.filled(0).ravel(),
            "completion_length": [len(x.ids) for x in completions],
            "cut_short": [not x.has_ended for x in completions],
            "no_signal": np.repeat(~has_signal, group),
            "rewards": np.ma.vstack([total, each]).T.filled(np.nan),
        }
        arrays = {name: batch.by_token(np.array(x)) for name, x in by_completion.items()}
        if self.num_iterations > 1:
            arrays["old_log_probs"] = batch.evaluate(
                "old_log_probs", lambda rows: self._scores(model, model, rows).log_probs
            )
        return arrays

    def loss(self, model: Model, batch: Batch, **frozen: Any) -> None:
        ours = self._scores(model, model, batch)
        is_token = mt.cast(ours.segments > 0, "float32")
        counts = is_token * (1 - float(self.mask_truncated_completions) * batch["cut_short"])
        share = is_token / mt.maximum(batch["completion_length"], 1)  # A completion's add up to 1.

        old = batch["old_log_probs"] if self.num_iterations > 1 else ours.log_probs
        ratio = mt.exp(counts * (ours.log_probs - mt.stop_gradient(old)))
        bounded = mt.clip_by_value(ratio, 1 - self.epsilon, 1 + (self.epsilon_high or self.epsilon))
        is_clipped = bounded * batch["advantage"] < ratio * batch["advantage"]
        losses = -mt.where(is_clipped, bounded, ratio) * batch["advantage"]
        if self.num_iterations > 1:
            mt.summary("clip_ratio", is_clipped, counts)
        if self.beta:
            theirs = self._scores(frozen["reference"], model, batch)
            gap = counts * (theirs.log_probs - ours.log_probs)
            kl = ratio * (mt.exp(gap) - gap - 1)  # With the ratio, its gradient is unbiased too.
            losses += self.beta * kl
            mt.summary("kl", kl, counts)
        if self.loss_type == "dr_grpo":
            losses *= batch["completion_length"] / self.rollouts(model).decoding.new_tokens
        mt.add_loss("policy", counts * losses, counts if self.loss_type == "dapo" else share)

        mt.summary("entropy", ours.entropy, counts)
        for name in "completion_length", "cut_short", "no_signal":
            mt.summary(name, batch[name], share)
        names = ["reward", *(f"rewards/{name}" for name in reward_names(self.rewards))]
        for name, values in zip(names, mt.unstack(batch["rewards"], "rewards"), strict=True):
            mt.summary(name, values, share * mt.equal(values, values))  # NaN is "does not apply".

    def _scores(self, scorer: Any, model: Model, batch: Batch) -> TokenScores:
        """At the temperature at which the tokens were sampled."""
        temperature = self.rollouts(model).decoding.temperature
        return scorer.token_scores(batch.for_inference(batch.vocabulary), temperature=temperature)


def _show(completions: Sequence[Completion], rewards: np.ndarray) -> None:
    """The best sample and the worst."""
    order = np.argsort(np.nan_to_num(rewards, nan=-np.inf))
    for index in order[np.linspace(len(order) - 1, 0, _SAMPLES_SHOWN, dtype=int)]:
        written = (sample := completions[index]).prompt.as_written
        prompt = written if isinstance(written, str) else written[-1].get("content", "")
        logger.info("reward %.3g  %r -> %r", rewards[index], prompt[-100:], sample.text[:300])
