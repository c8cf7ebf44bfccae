import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import meshtrain as mt
from meshtrain.models import Decoding
from meshtrain.training.generation.sampling import next_tokens

DRAWS = 4000
draw = jax.jit(next_tokens, static_argnums=4)


def frequencies(probabilities, temperature=1.0, top_p=1.0, top_k=None):
    logits = np.tile(np.log(probabilities), (DRAWS, 1))
    tokens = draw(logits, np.arange(DRAWS, dtype=np.uint32)[:, None], temperature, top_p, top_k)
    return np.bincount(tokens, minlength=len(probabilities)) / DRAWS


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.05, 0.5, 0.3, 0.15]),
        ({"temperature": 0.0}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, np.array([0.05, 0.5, 0.3, 0.15]) ** 2 / 0.365),
        ({"top_k": 3}, np.array([0, 0.5, 0.3, 0.15]) / 0.95),
        ({"top_k": 3, "top_p": 0.82}, [0, 0.625, 0.375, 0]),
    ],
)
def test_sampling_follows_the_distribution(options, expected):
    assert_allclose(frequencies([0.05, 0.5, 0.3, 0.15], **options), expected, atol=0.025)


@hypothesis.settings(max_examples=20)
@hypothesis.given(seed=st.integers(0, 999), top_p=st.floats(0.01, 0.99))
def test_top_p_samples_from_the_nucleus_that_a_sort_gives(seed, top_p):
    probabilities = np.random.default_rng(seed).dirichlet(np.ones(12))
    order = np.argsort(-probabilities)
    nucleus = order[: np.searchsorted(probabilities[order].cumsum(), top_p) + 1]
    expected = probabilities * np.isin(range(12), nucleus)
    found = frequencies(probabilities, top_p=top_p)
    assert not found[expected == 0].any()
    assert_allclose(found, expected / expected.sum(), atol=0.03)


def test_top_p_sorts_nothing():
    program = draw.lower(np.zeros((2, 99)), np.zeros((2, 1), np.uint32), 1.0, 0.9, None).as_text()
    assert "while" in program
    assert ".sort" not in program
    assert "top_k" not in program


@pytest.mark.parametrize(
    "options", [{"top_k": 5}, {"temperature": 1.0, "beam_size": 2}, {"num_samples": 2}]
)
def test_settings_that_would_do_nothing_are_refused(options):
    with pytest.raises(mt.UserError, match="TEMPERATURE"):
        Decoding(**options)
