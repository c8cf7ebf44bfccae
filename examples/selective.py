"""Selective language modelling (Lin et al., 2024), as a `Method`. selective.gin trains it."""

import dataclasses

import gin

import meshtrain as mt


@gin.register
@dataclasses.dataclass(frozen=True)
class SelectiveLoss(mt.Method):
    """Trains only on the tokens that a frozen reference model predicts better than this one."""

    reference: str  # A run, a folder or a hub name.

    def frozen_models(self):
        return {"reference": self.reference}

    def loss(self, model, batch, reference):
        tokens = batch.tokens("targets")
        labels = mt.shift(tokens.ids, -1, "length", wrap=False)
        has_label = mt.shift(tokens.positions > 0, -1, "length", wrap=False)
        ours, theirs = (
            mt.layers.softmax_cross_entropy_with_logits(x.logits(batch), labels, "vocab")
            for x in (model, reference)
        )
        is_chosen = has_label & (ours > theirs)
        mt.add_loss("cross_entropy", ours, is_chosen if batch.training else has_label)
        mt.summary("chosen", mt.cast(is_chosen, "float32"), has_label)
