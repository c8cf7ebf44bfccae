import functools
import itertools
import json

import jax
import numpy as np
import pytest

from meshtrain.training.generation import engine
from meshtrain.training.inference.scoring import Scorer
from tests.helpers import TINY, make_run, sentences, slow, write_lines
from tests.writing import (
    PROMPTS,
    assert_decodes_as_a_whole_pass,
    assert_greedy,
    generate,
    lively_variables,
)

SMALL = TINY | {"VOCAB_SIZE": 40, "Parallelism.unroll": False}
SAMPLING = {"temperature": 2.0, "top_p": 0.9, "num_samples": 3}


@functools.cache
def model(**settings):
    devices = 4 if "MESH_SHAPE" in settings else 1
    lengths = {"TASK_FEATURE_LENGTHS": {"targets": 256}}
    run = make_run("configs/lm.gin", devices=devices, **SMALL | lengths | settings)
    return run, lively_variables(run)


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
    settings = SMALL | settings | {"TASK_FEATURE_LENGTHS": {"inputs": 8, "targets": 8}}
    devices = 4 if "MESH_SHAPE" in settings else 1
    assert_decodes_as_a_whole_pass(make_run(f"configs/{config}.gin", devices=devices, **settings))


@pytest.mark.slow
def test_rows_of_very_different_lengths_share_a_cache_of_several_blocks():
    prompts = [np.random.default_rng(n).integers(3, 40, n).tolist() for n in (150, 2, 62, 127, 1)]
    assert_greedy(*model(), prompts, max_tokens=[4, 70, 5, 3, 9], slots=2)


def test_a_sample_depends_on_the_call_and_its_place_and_not_on_the_schedule():
    expected = generate(*model(), PROMPTS, **SAMPLING)
    assert len({tuple(x) for samples in expected for x in samples}) == 12
    assert generate(*model(), PROMPTS, slots=2, **SAMPLING) == expected
    assert generate(*model(), [[9], PROMPTS[1]], [1, 6], slots=2, **SAMPLING)[1] == expected[1]
    assert generate(*model(), PROMPTS, call=1, **SAMPLING)[0] != expected[0]


@pytest.mark.slow
def test_a_sample_does_not_depend_on_the_mesh():
    on_a_mesh = generate(*model(MESH_SHAPE="batch:2,model:2"), PROMPTS, **SAMPLING)
    assert on_a_mesh == generate(*model(), PROMPTS, **SAMPLING)


def test_samples_share_a_prefill_and_a_free_slot_is_filled_at_once(monkeypatch):
    prefills, prefill = [], engine.prefill
    monkeypatch.setattr(engine, "prefill", lambda *x: prefills.append(x[2]) or prefill(*x))
    generate(*model(), PROMPTS[:1], slots=2, **SAMPLING | {"num_samples": 8})
    assert len(prefills) == 1

    programs, steps = engine.Programs.of(model()[0].loaded, 2, {"targets": 16}), []
    step = programs.step
    monkeypatch.setattr(programs, "step", lambda *x: steps.append(1) or step(*x))
    written = generate(*model(), PROMPTS, [9, 3, 3, 3], slots=2)
    assert [len(x) for (x,) in written] == [9, 3, 3, 3]
    assert len(steps) == 9


def test_other_settings_and_weights_compile_nothing(caplog):
    run, variables = model()
    generate(run, variables, PROMPTS, **SAMPLING)
    halved = {name: x / 2 for name, x in variables.items()}
    with jax.log_compiles():
        generate(run, halved, PROMPTS[::-1], call=7, temperature=0.3, num_samples=2)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
        assert "Compiling" in caplog.text


@pytest.mark.parametrize("length_penalty", [0.0, slow(1.0)])
def test_a_wide_beam_finds_the_best_sequence(length_penalty):
    run, variables = model(VOCAB_SIZE=5)
    stop = run.corpus.encoder.token_ids.eos
    others = [token for token in range(5) if token != stop]
    sequences = [
        [*body, last]
        for size in range(3)
        for body in itertools.product(others, repeat=size)
        for last in ([stop] if size < 2 else range(5))
    ]
    scores = Scorer(run.loaded, [{"inputs": [3, 4], "targets": x} for x in sequences])(variables)
    best = np.argmax([row["score"] / row["tokens"] ** length_penalty for row in scores])
    found = generate(run, variables, [[3, 4]], 3, beam_size=80, length_penalty=length_penalty)
    assert found == [[sequences[best]]]


def test_stop_strings_samples_and_other_columns(cli):
    settings = TINY | {"TRAIN_FILE": write_lines("a.txt", sentences(300)), "VOCAB_SIZE": 40}
    cli("--gin_file=configs/lm.gin", "--model_dir=run", **settings, TRAIN_STEPS=1)
    file = write_lines("in.jsonl", [json.dumps({"id": 7, "inputs": "the cat"})])
    predict = "--model_dir=run", "--mode=predict", f"--input_file={file}"
    (whole,) = cli(*predict, TEMPERATURE=1, NUM_SAMPLES=2).rows
    assert whole["id"] == 7
    stop = max(whole["prediction"], key=len)[9:14]
    (cut,) = cli(*predict, TEMPERATURE=1, NUM_SAMPLES=2, STOP_STRINGS=[stop]).rows
    assert cut["prediction"] == [text.partition(stop)[0] for text in whole["prediction"]]
