import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import meshtrain as mt
from meshtrain.data.rows.packing import make_rows
from meshtrain.language.features import TokenIds

IDS = TokenIds(10, eos=1)
PAIR = {name: mt.TokenFeature(mt.Dimension("length", 6)) for name in ("inputs", "targets")}
JOINED = {"targets": mt.TokenFeature(mt.Dimension("length", 10), prefix="inputs")}
tokens = st.lists(st.integers(0, 9), min_size=1, max_size=6)


@given(st.lists(st.fixed_dictionaries({"inputs": tokens, "targets": tokens}), min_size=1))
def test_every_example_comes_back_out_of_its_packed_row(examples):
    rows, found = make_rows(examples, PAIR, IDS, pack=True), []
    for row, segments in enumerate(rows["inputs_segments"]):
        for segment in range(1, segments.max() + 1):
            places = {name: rows[f"{name}_segments"][row] == segment for name in PAIR}
            found.append({name: rows[name][row][places[name]].tolist() for name in PAIR})
            for name, where in places.items():
                assert_array_equal(rows[f"{name}_positions"][row][where], range(where.sum()))
    assert sorted(found, key=str) == sorted(({n: e[n] for n in PAIR} for e in examples), key=str)


def test_packing_wastes_little():
    sizes = np.random.default_rng(0).integers(3, 40, 128)
    features = {"targets": mt.TokenFeature(mt.Dimension("length", 64))}
    rows = make_rows([{"targets": [5] * size} for size in sizes], features, IDS, pack=True)
    assert np.mean(rows["targets_segments"] > 0) > 0.95


def test_inputs_are_joined_to_targets():
    examples = [
        {"inputs": [3, 1, 4, 1], "targets": [1, 1]},
        {"inputs": [1, 4, 3, 2, 1], "targets": [9, 8, 1, 2, 1]},
    ]
    rows = make_rows(examples, JOINED, IDS)
    assert rows["targets"].tolist() == [
        [3, 1, 4, 1, 1, 1, 0, 0, 0, 0],
        [1, 4, 3, 2, 1, 9, 8, 1, 2, 1],
    ]
    assert rows["targets_in_prefix"].sum(1).tolist() == [4, 5]


def test_trimming_keeps_the_end_of_a_prefix_and_does_not_end_a_cut_target():
    rows = make_rows([{"inputs": range(2, 10), "targets": [7] * 9 + [1]}], JOINED, IDS)
    assert rows["targets"].tolist() == [[5, 6, 7, 8, 9, 7, 7, 7, 7, 7]]


def test_an_id_outside_the_vocabulary_is_refused():
    with pytest.raises(mt.UserError, match="holds 10, but the model takes only 0 to 9"):
        make_rows([{"targets": [10]}], JOINED, IDS)
