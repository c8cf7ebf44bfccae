"""Matches a classifier's `LABELS` by name to those of the checkpoint that it starts from."""

import ast
import logging
import re
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from meshtrain.language import UserError
from meshtrain.language.graph import Variable
from meshtrain.models import Model
from meshtrain.training.model.sources import WeightSources

_NAMELESS = re.compile(r"(label_)?\d+")

logger = logging.getLogger(__name__)


def order_of_classes(model: Model, sources: WeightSources) -> list[int] | None:
    """The checkpoint's index of each of the run's labels, or None if no class has to move."""
    labels, saved = getattr(model, "labels", None) or (), _saved_labels(sources)
    ours, theirs = ([str(x).casefold() for x in names] for names in (labels, saved))
    if len(ours) != len(theirs) or ours == theirs:  # A head of another size starts anew.
        return None
    if sorted(ours) == sorted(theirs):
        return [theirs.index(name) for name in ours]
    if any(all(map(_NAMELESS.fullmatch, names)) for names in (ours, theirs)):
        return None
    if any(name in theirs and theirs[index] != name for index, name in enumerate(ours)):
        raise UserError(
            f"LABELS = {list(labels)} has some of the checkpoint's labels, {saved}, in other "
            "places. Use all its names, or keep its order."
        )
    logger.warning("LABELS = %s are taken to be the checkpoint's %s, in order.", labels, saved)
    return None


def in_order(variable: Variable, weights: jax.Array, order: Sequence[int] | None) -> jax.Array:
    """A variable's weights, with any dimension `classes` put in that order."""
    shape = variable.shape
    if order is None or "classes" not in shape:
        return weights
    take = jax.jit(jnp.take, static_argnums=2, out_shardings=weights.sharding)
    return take(weights, np.array(order), shape.axis("classes"))


def _saved_labels(sources: WeightSources) -> list[str]:
    if sources.pretrained:
        return sources.public_checkpoint.labels or []
    saved = sources.initial_checkpoint.metadata["model"]
    return [
        str(ast.literal_eval(x))
        for key, x in saved.items()
        if re.fullmatch(r"model\.labels\.\d+", key)
    ]
