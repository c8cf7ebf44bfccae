"""Generates with the engine, and checks the result against whole passes."""

import dataclasses

import jax
import numpy as np

from meshtrain.training.generation.engine import Engine
from meshtrain.training.generation.samples import Request
from meshtrain.training.inference.batches import Inference

PROMPTS = [[5, 6, 7, 8, 9, 10], [11], [12, 13, 14], [15, 16]]


def lively_variables(run):
    """Weights with which the layers, and not the embedding alone, decide each token."""
    rng = np.random.default_rng(0)

    def lively(name, x):
        noise = jax.device_put(rng.normal(0, 0.2, x.shape).astype(x.dtype), x.sharding)
        return 3 * x if name.endswith("kernel") else x + noise

    return {name: lively(name, x) for name, x in run.lowering.initialize().items()}


def generate(run, variables, prompts, max_tokens=6, slots=None, call=0, **decoding):
    """For each prompt, each sample's tokens. `max_tokens` may be one for each prompt."""
    limits = np.broadcast_to(max_tokens, len(prompts)).tolist()
    requests = [
        Request(run.model.prefill_ids({"inputs": prompt}), limit)
        for prompt, limit in zip(prompts, limits, strict=True)
    ]
    engine = Engine(run.loaded, dataclasses.replace(run.model.decoding, **decoding), slots)
    return [[x.tokens for x in samples] for samples in engine.generate(variables, requests, call)]


def whole_pass(run, variables, groups):
    """The logits of rows that each hold a group of examples, and which of them predict a target."""

    def outputs(batch, _):
        hidden, _, is_counted = run.model.teacher_forced(batch)
        return run.model.head(hidden, batch), is_counted

    examples = [example for group in groups for example in group]
    indices = np.split(np.arange(len(examples)), np.cumsum([len(x) for x in groups])[:-1])
    inference = Inference(
        run.loaded, "pass", outputs, examples, run.model.features(), groups=list(map(list, indices))
    )
    return list(inference.rows(variables))


def assert_greedy(run, variables, prompts=PROMPTS, **options):
    """Each token that the engine writes is the likeliest in a pass over the whole text."""
    written = [samples[0] for samples in generate(run, variables, prompts, **options)]
    groups = [[{"inputs": x, "targets": y}] for x, y in zip(prompts, written, strict=True)]
    for tokens, (logits, is_counted) in zip(
        written, whole_pass(run, variables, groups), strict=True
    ):
        chosen = logits[is_counted][range(len(tokens)), tokens]
        np.testing.assert_allclose(chosen, logits[is_counted].max(1), atol=1e-4)
    return written


def assert_decodes_as_a_whole_pass(run):
    assert len(set(np.concatenate(assert_greedy(run, lively_variables(run))))) > 4
