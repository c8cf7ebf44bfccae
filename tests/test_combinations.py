"""Features that work alone must work together. `tests/combinations.py` draws them."""

import pytest

from tests.combinations import compare


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("seed", [6, 23])  # GPT-2 and BERT, each in a pipeline.
def test_a_drawn_combination_gives_what_one_device_does(tmp_path, seed):
    assert not compare(seed, str(tmp_path), layouts=1), "refused, so nothing was compared"
