"""Makes sure that a model with parts of the user's decodes as it was trained."""

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np

from meshtrain.language import UserError
from meshtrain.models import Mixer
from meshtrain.models.text.generative import GenerativeModel
from meshtrain.training.generation.programs import Programs, prefill
from meshtrain.training.model.loaded import LoadedModel
from meshtrain.training.step.interface import Arrays

_LENGTH = 6
_TOLERANCE = 1e-3  # Of the logits' spread, in float32.


def check_cached_decoding(loaded: LoadedModel, variables: Arrays) -> None:
    """Refuses a model whose decoding step gives other logits than a pass over the whole text."""
    model, token_ids = loaded.definition.model, loaded.encoder.token_ids
    if not (parts := list(dict.fromkeys(_users_parts(model)))):
        return
    assert isinstance(model, GenerativeModel)
    assert token_ids
    definition = loaded.definition.computing_in("float32")
    compiled = loaded.compiled_once("cache check", dict)
    exact = dataclasses.replace(loaded, definition=definition, compiled=compiled)

    *earlier, last = np.random.default_rng(0).integers(token_ids.size, size=_LENGTH).tolist()
    ids = dict.fromkeys(model.prefill_ids({"inputs": earlier}), earlier)
    with jax.default_matmul_precision("highest"):
        programs = Programs.of(exact, exact.row_multiple, dict.fromkeys(ids, _LENGTH))
        rows = programs.insert(programs.empty(), prefill(exact, variables, [ids]), 0, 0)
        step = (np.full(programs.slots, x, np.int32) for x in (last, len(earlier)))
        stepped = programs.step(rows, programs.weights(variables), *step)
        at_once = prefill(exact, variables, [ids | {"targets": [*earlier, last]}])
    replicated = loaded.lowering.sharding_of_split({})
    gather = jax.jit(lambda logits: logits[0, : token_ids.size], out_shardings=replicated)
    cached, whole = (np.asarray(gather(x.logits)) for x in (stepped, at_once))
    if np.abs(cached - whole).max() > _TOLERANCE * whole.std():
        raise UserError(
            f"this model cannot decode with the KV cache, since {' or '.join(parts)} gives a token "
            "another value when it is read alone. A decoding step has only the latest token, so "
            "tokens may meet only in `attend`, or in a Mixer. Training, `eval` and `score` are "
            "not affected."
        )


def _users_parts(part: object) -> Iterator[str]:
    """The name of each class in a model that is not one of ours."""
    if isinstance(part, list | tuple):
        for item in part:
            yield from _users_parts(item)
    elif dataclasses.is_dataclass(part) or isinstance(part, Mixer):
        if not type(part).__module__.startswith("meshtrain."):
            yield type(part).__name__
        yield from _users_parts(list(vars(part).values()))
