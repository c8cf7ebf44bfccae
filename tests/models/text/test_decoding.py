import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import meshtrain as mt
from meshtrain.data.rows.packing import make_rows
from meshtrain.models.text.decoding import Decoding
from meshtrain.models.text.stepping import Decoder
from tests.helpers import TINY, make_run, slow, teacher_forced

PROMPTS = [[5, 6, 7, 8, 9, 10], [11], [12, 13, 14], [15, 16]]
SMALL = TINY | {"VOCAB_SIZE": 40, "MAX_DECODE_LENGTH": 6, "Parallelism.unroll": False}


def run_method(run, method, examples, variables):
    graph, outputs = run.definition.build(
        method, run.model.features(), len(examples), training=False
    )
    rows = make_rows(examples, run.model.features(), run.corpus.encoder.token_ids)
    return jax.device_get(run.lowering.with_graph(graph).compile(outputs)(variables, rows))


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ("lm", {"NUM_KV_HEADS": 2, "Transformer.attention_windows": [None, 3]}),
        slow(
            "lm",
            {
                "POSITIONS": "learned",
                "Transformer.norm_placement": "post",
                "MESH_SHAPE": "batch:2,model:2",
            },
        ),
        slow("moe", {"NUM_EXPERTS": 4, "MESH_SHAPE": "expert:4"}),
        (
            "t5",
            {"MESH_SHAPE": "x:2,y:2", "LAYOUT": "length:x,vocab:y", "STORAGE_LAYOUT": "d_model:x"},
        ),
    ],
)
def test_cached_decoding_chooses_what_a_whole_pass_does(config, settings):
    lengths = {"inputs": 8, "targets": 8}
    devices = 4 if "MESH_SHAPE" in settings else 1
    run = make_run(
        f"configs/{config}.gin", devices=devices, **SMALL, **settings, TASK_FEATURE_LENGTHS=lengths
    )
    variables = run.lowering.initialize()
    # So that the layers, and not the embedding alone, decide each token.
    variables = {name: x * (3 if name.endswith("kernel") else 1) for name, x in variables.items()}
    written = run_method(
        run, run.model.predict, [{"inputs": p, "targets": []} for p in PROMPTS], variables
    )
    examples = [
        {"inputs": p, "targets": row[row >= 0]} for p, row in zip(PROMPTS, written, strict=True)
    ]
    logits, labels, counts = run_method(
        run, lambda batch: teacher_forced(run.model, batch), examples, variables
    )
    assert counts.sum() == (written >= 0).sum()
    assert len(np.unique(written)) > 4
    assert_array_equal(logits.argmax(-1)[counts], labels[counts])


def decode_chain(decoding, log_probabilities, first):
    """Decodes a Markov chain in which 0 is the stop token."""
    size = len(log_probabilities)
    with mt.Graph():
        table = mt.constant(log_probabilities, f"previous:{size},vocab:{size}")
        first = mt.constant(first, f"batch:{len(first)}")
        tokens = decoding(
            Decoder(lambda token, _, s: (mt.gather(table, token, "previous"), s), first, {}, (0,))
        )
    return mt.evaluate(tokens)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.05, 0.5, 0.3, 0.15]),
        ({"temperature": 0.5}, np.array([0.05, 0.5, 0.3, 0.15]) ** 2 / 0.365),
        ({"top_k": 3}, np.array([0, 0.5, 0.3, 0.15]) / 0.95),
        ({"top_p": 0.6}, [0, 0.625, 0.375, 0]),
    ],
)
def test_sampling_follows_the_distribution(options, expected):
    decoding = Decoding(max_length=2, **{"temperature": 1.0} | options)
    tokens = decode_chain(decoding, np.log([[0.05, 0.5, 0.3, 0.15]] * 4), [1] * 4000)
    assert_allclose(np.bincount(tokens[:, 0], minlength=4) / 4000, expected, atol=0.025)
    assert ((tokens[:, 0] == 0) == (tokens[:, 1] == -1)).all()
    assert np.mean(tokens[:, 0] == tokens[:, 1]) < 0.7


@pytest.mark.parametrize("length_penalty", [0.0, 1.0])
def test_a_wide_beam_finds_the_best_sequence(length_penalty):
    table = np.log(np.random.default_rng(3).dirichlet(np.ones(4), 4))

    def score(first, tokens):
        return table[[first, *tokens[:-1]], tokens].sum() / len(tokens) ** length_penalty

    sequences = [
        [*body, last]
        for size in range(3)
        for body in itertools.product([1, 2, 3], repeat=size)
        for last in ([0] if size < 2 else range(4))
    ]
    found = decode_chain(Decoding(3, beam_size=36, length_penalty=length_penalty), table, [1, 2, 3])
    for first, row in zip([1, 2, 3], found, strict=True):
        assert score(first, row[row >= 0]) == pytest.approx(max(score(first, s) for s in sequences))


@pytest.mark.parametrize("beam_size", [1, 2])
def test_decoding_stops_when_every_row_has_ended(beam_size):
    steps = []

    def step(token, count, state):
        def record(count):
            jax.debug.callback(steps.append, count)
            return count

        is_late = mt.jax_operation(record, [count], []) >= 2
        logits = mt.where(is_late, 9.0, -9.0) * mt.one_hot(token * 0, mt.Dimension("vocab", 4))
        return logits, state

    with mt.Graph():
        tokens = Decoding(50, beam_size=beam_size)(
            Decoder(step, mt.ones("batch:2", "int32"), {}, (0,))
        )
    assert mt.evaluate(tokens)[0, :4].tolist() == [1, 1, 0, -1]
    assert len(steps) == 3


@pytest.mark.parametrize("options", [{"top_k": 5}, {"temperature": 1.0, "beam_size": 2}])
def test_settings_that_would_do_nothing_are_refused(options):
    with pytest.raises(mt.UserError, match="TEMPERATURE"):
        Decoding(**options)
