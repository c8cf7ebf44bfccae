"""Makes sure that a model with parts of the user's decodes as it was trained."""

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np

from meshtrain.language import Dimension, UserError
from meshtrain.language.features import token_features
from meshtrain.models.text.generative import GenerativeModel
from meshtrain.training.inference.batches import Inference, shortest_length
from meshtrain.training.model.loaded import LoadedModel
from meshtrain.training.step.interface import Arrays

_ROWS = 4
_TOLERANCE = 1e-3  # Of the logits' spread, in float32.


def check_cached_decoding(loaded: LoadedModel, variables: Arrays) -> None:
    """Refuses a model whose decoding step gives other logits than a pass over the whole text."""
    model, token_ids = loaded.definition.model, loaded.encoder.token_ids
    if not isinstance(model, GenerativeModel) or not (parts := list(_users_parts(model))):
        return
    assert token_ids
    if experts := model.transformer.experts:  # A whole pass may drop tokens, and a step never does.
        experts = dataclasses.replace(experts, eval_capacity_factor=None)
        model = dataclasses.replace(
            model, transformer=dataclasses.replace(model.transformer, experts=experts)
        )
    # The prompts must fill their rows, and a row's length must suit the layout.
    features = {
        name: dataclasses.replace(
            x, length=Dimension(x.length.name, shortest_length(loaded.lowering, x.length, 1))
        )
        for name, x in token_features(model.features()).items()
    }
    rng = np.random.default_rng(0)
    prompts = [
        {name: rng.integers(token_ids.size, size=x.length.size) for name, x in features.items()}
        for _ in range(_ROWS)
    ]
    with jax.default_matmul_precision("highest"):
        both = Inference(
            loaded,
            "cache check",
            lambda batch, _: model.logits_with_and_without_the_cache(batch),
            prompts,
            features,
            activation_dtype="float32",
        )
        cached, whole = (x[..., : token_ids.size] for x in next(both.batches(variables)))
    if np.abs(cached - whole).max() > _TOLERANCE * whole.std():
        raise UserError(
            f"this model cannot decode with the KV cache, since {' or '.join(parts)} gives a token "
            "another value when it is read alone. A decoding step has only the latest token, so "
            "tokens may meet only in `attend`. Training, `eval` and `score` are not affected."
        )


def _users_parts(part: object) -> Iterator[str]:
    """The name of each class in a model that is not one of ours."""
    if dataclasses.is_dataclass(part):
        if not type(part).__module__.startswith("meshtrain."):
            yield type(part).__name__
        for field in dataclasses.fields(part):
            yield from _users_parts(getattr(part, field.name))
