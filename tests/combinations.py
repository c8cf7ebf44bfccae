"""Draws a model with features, and ways to lay it out, and compares each with one device.

`python -m tests.combinations FIRST LAST` tries the models of more seeds than the test does.
"""

import math
import random
import sys
import tempfile
import traceback

import jax
import numpy as np

from meshtrain import UserError
from meshtrain.data.text.documents import Pair
from meshtrain.training.inference.prediction import Predictor
from tests.helpers import TENSOR_PARALLEL, TINY, make_run, synthetic_batches
from tests.pretrained.random_models import save_model

PUBLIC_FAMILIES = {"lm": ["gpt2", "gpt_neo", "llama"], "t5": ["t5"], "bert": ["bert"], "moe": []}
OPTIMIZERS = ["adamw", "adafactor", "momentum", "sgd"]

# Each setting's choices. One that is drawn as None is left unset.
ANY_MODEL = {
    "DROPOUT_RATE": [0.0, 0.1],
    "Transformer.attention_dropout_rate": [None, None, None, 0.1],
    "Z_LOSS": [None, 0.01],
    "LABEL_SMOOTHING": [None, 0.1],
    "CLIP_NORM": [None, 0.1],
    "FROZEN_VARIABLES": [None, None, [".*/attention/.*"], [".*embedding.*"]],
    "Data.pack": [True, True, False],
    "RANDOM_SEED": [0, 7],
}
NEW_MODEL = {
    "NUM_LAYERS": [2, 4],
    "NUM_KV_HEADS": [None, 2],
    "POSITIONS": ["learned", "rotary", "relative"],
    "Transformer.norm_placement": ["pre", "post"],
    "Transformer.attention_windows": [None, None, [3], [None, 3]],
}
ANY_LAYOUT = {
    "MICROBATCHES": [1, 2, 2, 4],
    "REMAT": ["none", "projections", "attention", "qkv", "full"],
    "ATTENTION_KERNEL": ["auto", "plain", "blockwise"],
    "Parallelism.unroll": [False, False, True],
    "DEBUG_NANS": [None] * 9 + [True],
}


def drawn(rng, choices):
    settings = {name: rng.choice(values) for name, values in choices.items()}
    return {name: value for name, value in settings.items() if value is not None}


def draw_model(rng, folder):
    """The gin files and the settings that decide the results."""
    config = rng.choice(list(PUBLIC_FAMILIES))
    files = [f"configs/{config}.gin", f"optimizers/{rng.choice(OPTIMIZERS)}.gin"]
    lengths = {"inputs": 8, "targets": 8} if config == "t5" else {"targets": 16}
    settings = drawn(rng, ANY_MODEL) | {"TASK_FEATURE_LENGTHS": lengths, "BATCH_SIZE": 16}
    settings |= {"WARMUP_STEPS": 0, "LEARNING_RATE": 0.01, "MAX_EVAL_EXAMPLES": 5}
    if config != "bert":
        settings |= {"MAX_DECODE_LENGTH": 3, "BEAM_SIZE": rng.choice([1, 2])}
    if config == "moe":
        settings |= {"NUM_EXPERTS": 4, "EXPERTS_PER_TOKEN": rng.choice([1, 2])}
    if PUBLIC_FAMILIES[config] and rng.random() < 0.5:
        changes = {"num_decoder_layers": 2} if config == "t5" else {}
        save_model(folder, rng.choice(PUBLIC_FAMILIES[config]), changes)
        return files, settings | {"PRETRAINED": folder}
    return files, TINY | {"VOCAB_SIZE": 100} | drawn(rng, NEW_MODEL) | settings


def draw_layout(rng, files):
    """The number of devices, and settings that must change no result."""
    names = ["batch", "model", "context", "stage"] + (["expert"] if "moe" in files[0] else [])
    mesh = dict.fromkeys(rng.sample(names, rng.choice([1, 2, 2, 3])), 2)
    if len(mesh) < 3 and rng.random() < 0.25:
        mesh[rng.choice(list(mesh))] = 4
    axis = rng.choice(list(mesh))
    choices = ANY_LAYOUT | {"STORAGE_LAYOUT": [None, f"d_model:{axis}"]}
    if "bert" not in files[0]:
        choices["LOSS_CHUNKS"] = [None, 2, 4]
    if mesh.keys() == {"batch", "model"}:  # Sequence parallelism.
        choices["LAYOUT"] = [None, f"batch:batch,residual_length:model,{TENSOR_PARALLEL}"]
    choices["OFFLOAD"] = [None, None, None, "activations", "optimizer", "both"]
    shape = ",".join(f"{name}:{size}" for name, size in mesh.items())
    return math.prod(mesh.values()), drawn(rng, choices) | {"MESH_SHAPE": shape}


def results(run, mode):
    """The losses and gradient norms of two steps, and what `mode` gives before them."""
    variables, found = run.initial_variables(), {}
    if mode == "eval":
        found["eval"] = run.evaluators()[0](variables, 0)[0]["loss"]
    if mode == "predict":
        prompts = [
            run.experiment.data.objective.prompt(Pair("the cat"), run.corpus.encoder.tokenizer)
        ]
        found["predict"] = list(Predictor(run.loaded, prompts)(variables))
    step, state = run.train_step.executable(), run.train_step.initial_state(variables)
    shardings = {name: x.sharding for name, x in run.train_step.abstract_batch.items()}
    for number, batch in enumerate(synthetic_batches(run, 2)):
        state, logged = step(state, jax.device_put({k: batch[k] for k in shardings}, shardings))
        found |= {f"{name} {number}": float(logged[name]) for name in ("loss", "gradient_norm")}
    return found


def compare(seed, folder, layouts):
    """Raises unless each layout gives what one device does or is refused. Returns the refusals."""
    rng = random.Random(seed)
    files, model = draw_model(rng, folder)
    can_predict = "PRETRAINED" in model and "bert" not in files[0]  # Others have no tokenizer.
    mode = rng.choice(["train", "eval", "predict" if can_predict else "train"])
    print(f"seed {seed}: {mode} {files} {model}", flush=True)
    expected, refusals = results(make_run(*files, **model), mode), []
    for _ in range(layouts):
        devices, layout = draw_layout(rng, files)
        print(f"  {layout}", flush=True)
        try:
            found = results(make_run(*files, devices=devices, **model, **layout), mode)
        except UserError as error:
            print(f"    refused: {error}")
            refusals.append(error)
            continue
        for name, value in expected.items():
            if name == "predict":
                assert found[name] == value
            else:
                np.testing.assert_allclose(found[name], value, rtol=2e-4, err_msg=name)
    return refusals


if __name__ == "__main__":
    from meshtrain.cli.environment import prepare_process

    prepare_process(cpu_devices=8)
    failures = 0
    for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        with tempfile.TemporaryDirectory() as scratch:
            try:
                compare(seed, scratch, layouts=4)
            except Exception:
                traceback.print_exc()
                failures += 1
        jax.clear_caches()
    sys.exit(f"{failures} seeds failed" if failures else 0)
