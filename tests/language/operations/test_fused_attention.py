import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import meshtrain as mt


@settings(max_examples=12)
@given(st.booleans(), st.sampled_from([None, 1, 3]), st.sampled_from([1, 2, 4]), st.booleans())
def test_attention_is_a_softmax_over_the_keys_that_a_query_may_see(
    causal, window, kv_heads, biased
):
    rng = np.random.default_rng(0)
    q, (k, v) = rng.normal(size=(2, 6, 4, 3)), rng.normal(size=(2, 2, 6, kv_heads, 3))
    bias = rng.normal(size=(4, 6, 6)) * biased
    segments = np.array([[1, 1, 1, 1, 2, 2], [1, 2, 2, 2, 2, 0]])
    expected = np.zeros_like(q)
    for b, i, h in np.ndindex(2, 6, 4):
        seen = [
            j
            for j in range(6)
            if segments[b, j] == segments[b, i]
            and (j <= i or not causal)
            and abs(i - j) < (window or 6)
        ]
        group = h // (4 // kv_heads)
        weights = np.exp(k[b, seen, group] @ q[b, i, h] / 3**0.5 + bias[h, i, seen])
        expected[b, i, h] = weights @ v[b, seen, group] / weights.sum()

    with mt.Graph():
        y = mt.attention(
            mt.constant(q, "b:2,l:6,h:4,d:3"),
            *(mt.constant(x, f"b:2,m:6,g:{kv_heads},d:3") for x in (k, v)),
            length="l",
            memory_length="m",
            key_dim="d",
            grouped_heads=("h", "g"),
            bias=mt.constant(bias, "h:4,l:6,m:6") if biased else None,
            causal=causal,
            window=window,
            segments=(mt.constant(segments, "b:2,l:6"), mt.constant(segments, "b:2,m:6")),
        )
    assert_allclose(mt.evaluate(y), expected, atol=1e-5)
