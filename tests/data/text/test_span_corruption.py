import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshtrain.data.text.span_corruption import SpanCorruption

SENTINELS = list(range(-1, -101, -1))


@given(st.integers(2, 200), st.integers(2, 60), st.floats(0.05, 0.9), st.floats(1, 6), st.data())
def test_the_spans_fit_and_put_the_text_back_together(
    inputs_room, targets_room, density, span, data
):
    spans = SpanCorruption(density, span)
    ids = list(range(data.draw(st.integers(2, spans.longest_text(inputs_room, targets_room)))))
    inputs, targets = spans.corrupt(ids, SENTINELS, np.random.default_rng(0))
    assert len(inputs) <= inputs_room
    assert len(targets) <= targets_room
    starts = [i for i, token in enumerate(targets) if token < 0]
    cut = {part[0]: list(part[1:]) for part in np.split(targets, starts[1:])}
    assert [token for item in inputs for token in cut.get(item, [item])] == ids


def test_t5s_own_lengths():
    spans = SpanCorruption(0.15, 3.0)
    assert spans.longest_text(511, 113) == 568
    noise, count = spans.counts(568)
    assert (noise / 568, noise / count) == pytest.approx((0.15, 3), rel=0.02)
