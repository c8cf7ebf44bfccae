"""cuDNN's passes over packed rows, with no bound on the documents in a row.

cuDNN takes a list of documents whose length is fixed when it is compiled, and it keeps statistics
for a whole row for each of them. So the list is short, and a device's rows share it. Documents that
find no place wait for a later round. With room for 4, and padding counted as a document:

    segment ids    1 1 1 2 2 0    1 2 3 3 3 3
    document       0 0 0 1 1 2    3 4 5 5 5 5
    starts         0 3 5 6 7                      round 0
                   7 8 12 12 12                   round 1

Round 0 is all that most batches need, and only its statistics are saved. The backward pass computes
any later round again. Ids that are not in runs, such as 1 2 1, have no such list. Then the result
is that of `blockwise`, which is slow. So every batch gets the result that the language defines.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from meshtrain.lowering.kernels.cudnn.primitives import QKV, Mask, Passes

Segments = tuple[jax.Array, jax.Array]  # The queries' ids and the keys', each [rows, length].

_MOST_DOCUMENTS = 32  # Their statistics then take half the memory of the output.
_TOKENS_FOR_A_DOCUMENT = 32


def bound(length: int) -> int:
    """How many documents a round has room for, for each row of this length."""
    return max(2, min(length // _TOKENS_FOR_A_DOCUMENT, _MOST_DOCUMENTS))


@dataclasses.dataclass(frozen=True)
class PackedPasses:
    """As `Passes`, with segment ids for a mask.

    Args:
        general: The same attention for any ids, as a differentiable JAX function.
    """

    passes: Passes
    general: Callable[[QKV, Segments], jax.Array]

    def forward(self, qkv: QKV, segments: Segments) -> tuple[jax.Array, jax.Array]:
        documents = _Documents.of(segments)
        output, statistics = self.passes.forward(qkv, documents.mask(0))
        output = documents.completed(
            output,
            one_round=lambda mask: self.passes.forward(qkv, mask)[0],
            general=lambda: self.general(qkv, segments),
        )
        return output, statistics

    def backward(
        self,
        qkv: QKV,
        segments: Segments,
        output: jax.Array,
        statistics: jax.Array,
        d_output: jax.Array,
    ) -> QKV:
        def one_round(mask: Mask) -> QKV:
            return self.passes.backward(qkv, mask, *self.passes.forward(qkv, mask), d_output)

        def general() -> Any:
            _, pull_back = jax.vjp(lambda qkv: self.general(qkv, segments), qkv)
            return pull_back(d_output)[0]

        documents = _Documents.of(segments)
        gradients = self.passes.backward(qkv, documents.mask(0), output, statistics, d_output)
        return documents.completed(gradients, one_round, general)


class _Documents(NamedTuple):
    """The runs of equal ids in a device's rows."""

    number: jax.Array  # [rows, length]: each token's document, counted over all the rows.
    is_start: jax.Array  # [rows, length]
    are_whole: jax.Array  # Whether no id has two runs in a row, and the keys have the same ids.

    @classmethod
    def of(cls, segments: Segments) -> "_Documents":
        ids, key_ids = segments
        is_start = jnp.pad(ids[:, 1:] != ids[:, :-1], [(0, 0), (1, 0)], constant_values=True)
        number = jnp.cumsum(is_start.ravel(), dtype=jnp.int32).reshape(ids.shape) - 1
        # Ids that rise cannot come back. They may fall once, to padding, if they stay lower.
        falls = jnp.sum(ids[:, 1:] < ids[:, :-1], axis=1)
        rise = (falls == 0) | ((falls == 1) & (ids[:, -1] < ids[:, 0]))
        return cls(number, is_start, rise.all() & (ids == key_ids).all())

    @property
    def room(self) -> int:
        """The documents in one round."""
        rows, length = self.number.shape
        return rows * bound(length)

    def mask(self, round_index: jax.Array | int) -> Mask:
        tokens = self.number.size
        places = jnp.where(self.is_start, self.number - round_index * self.room, -1).ravel()
        starts = jnp.full(self.room + 1, tokens, jnp.int32).at[places]
        return Mask(starts.set(jnp.arange(tokens), mode="drop", wrap_negative_indices=False))

    def completed(
        self, first: Any, one_round: Callable[[Mask], Any], general: Callable[[], Any]
    ) -> Any:
        """The results for all the tokens, given those of round 0."""
        round_of_token = (self.number // self.room)[..., None, None]
        rounds = self.number[-1, -1] // self.room + 1

        def add_round(index: jax.Array, so_far: Any) -> Any:
            results = one_round(self.mask(index))
            is_new = round_of_token == index
            return jax.tree.map(lambda new, old: jnp.where(is_new, new, old), results, so_far)

        cases = [
            lambda first: first,
            lambda first: jax.lax.fori_loop(1, rounds, add_round, first),
            lambda _: general(),
        ]
        with jax.named_scope("after_round_0"):
            return jax.lax.switch(jnp.where(self.are_whole, rounds > 1, 2), cases, first)
