import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshtrain.data.rows.packing import join_rows, select_rows
from meshtrain.data.rows.shuffle import hashed, shuffled, turns_taken
from tests.data.store.corpora import (
    END,
    corpus_of,
    documents,
    words_in,
    write_pairs,
    write_texts,
)

SIZES = np.random.default_rng(0).integers(2, 14, 200).tolist()


def first_rows(corpus, count, hosts=1):
    """Each host reads only its own of the 4 shards of batches of 8."""
    sources = [corpus.stream(8, 4, range(host, 4, hosts)) for host in range(hosts)]
    rows = []
    for _ in range(-(-count // 8)):
        by_shard = {shard: x for source in sources for shard, x in source.read().items()}
        rows += [by_shard[shard] for shard in range(4)]
    return select_rows(join_rows(rows), slice(count))


@given(st.integers(1, 3000), st.integers(0, 2**31))
def test_a_shuffle_is_a_permutation(count, seed):
    assert sorted(shuffled(np.arange(count), count, hashed(seed))) == list(range(count))


def test_a_shuffle_leaves_no_order_behind():
    places = np.arange(20_000)
    first, second = (shuffled(places, len(places), hashed(seed)) for seed in (0, 1))
    for x, y in (places, first), (first, second), (first[1:], first[:-1]):
        assert abs(np.corrcoef(x, y)[0, 1]) < 0.03


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=5), st.integers(0, 10**10))
def test_each_turn_goes_to_one_source_and_none_falls_behind(weights, start):
    turns = start + np.arange(50)
    taken = turns_taken(turns, weights)
    assert (np.eye(len(weights))[0] == np.sort(np.diff(taken), axis=0)[::-1].T).all()
    assert np.abs(taken - np.outer(weights, turns) / sum(weights)).max() <= len(weights)


@pytest.mark.parametrize("hosts", [1, 2, 4])
@pytest.mark.parametrize("write", [write_texts, write_pairs])
def test_each_epoch_has_every_token_once_in_an_order_of_its_own(write, hosts):
    texts = documents(SIZES)
    corpus = corpus_of(write("corpus.jsonl", texts))
    (size,) = corpus.dataset.sizes()
    assert (size.examples, size.tokens) == (len(texts), sum(SIZES) + len(texts))

    rows = first_rows(corpus, 2 * size.rows, hosts)
    first, second = (select_rows(rows, slice(i * size.rows, (i + 1) * size.rows)) for i in (0, 1))
    for epoch in first, second:
        assert sorted(words_in(epoch)) == [i for ids in texts for i in ids]
        assert np.count_nonzero(epoch["targets"] == END) == len(texts)
    assert words_in(first).tolist() != words_in(second).tolist()
    np.testing.assert_equal(rows, first_rows(corpus, 2 * size.rows, hosts=1))


@pytest.mark.parametrize("write", [write_texts, write_pairs])
def test_a_segment_is_a_stretch_of_one_document(write):
    texts = documents(SIZES)
    document_of = {word: number for number, ids in enumerate(texts) for word in ids}
    rows = first_rows(corpus_of(write("corpus.jsonl", texts)), 100)
    arrays = (rows[f"targets{suffix}"] for suffix in ("", "_segments", "_positions"))
    for ids, segments, positions in zip(*arrays, strict=True):
        for segment in range(1, segments.max() + 1):
            own = ids[segments == segment]
            assert END not in own[:-1]
            assert len({document_of[word] for word in own if word != END}) <= 1
            assert (np.diff(own[own != END]) == 1).all()
            assert positions[segments == segment].tolist() == list(range(len(own)))


def test_another_seed_gives_other_batches():
    name = write_texts("corpus.jsonl", documents(SIZES))
    first, second = (first_rows(corpus_of(name, RANDOM_SEED=seed), 8) for seed in (0, 1))
    assert words_in(first).tolist() != words_in(second).tolist()


def test_a_mixtures_weights_are_shares_of_the_tokens():
    # The pairs fill their rows to 10 of 16, so the rows' shares are not the weights.
    web = write_texts("web.jsonl", documents([50] * 20))
    pairs = write_pairs("pairs.jsonl", documents([9] * 40, first=2000))
    code = write_texts("code.jsonl", documents([7] * 30, first=3000))
    rows = first_rows(corpus_of({web: 6, pairs: 3, code: 1}), 1000)
    source_of_row = np.digitize(rows["targets"].max(axis=1), [2000, 3000])
    tokens = np.bincount(source_of_row, np.count_nonzero(rows["targets_segments"], axis=1))
    assert tokens / tokens.sum() == pytest.approx([0.6, 0.3, 0.1], abs=0.005)


@pytest.mark.parametrize("write", [write_texts, write_pairs])
@pytest.mark.parametrize(("length", "mean"), [(2048, 30), (8192, 300)])
def test_long_rows_of_short_texts_are_full(write, length, mean):
    sizes = np.random.default_rng(0).integers(2, 2 * mean, 40 * length // mean).tolist()
    corpus = corpus_of(write("corpus.jsonl", documents(sizes)), length)
    assert (
        first_rows(corpus, corpus.dataset.sizes()[0].rows)["targets_segments"] > 0
    ).mean() > 0.97


def test_a_position_is_small_and_any_step_is_reached_at_once():
    corpus = corpus_of(write_texts("corpus.jsonl", documents([100_000, 5])))
    unbroken, resumed = corpus.stream(8, 2), corpus.stream(8, 2)
    saved = dict(np.load(io.BytesIO(unbroken.state(unused=[])[0])))
    np.savez(late := io.BytesIO(), **saved | {"rows": 8 * 10**9})
    unbroken.restore(dict.fromkeys(range(2), late.getvalue()))
    batches = [unbroken.read() for _ in range(3)]
    positions = unbroken.state(unused=batches[1:])
    assert max(map(len, positions.values())) < 1000
    resumed.restore(positions)
    np.testing.assert_equal([resumed.read(), resumed.read()], batches[1:])
