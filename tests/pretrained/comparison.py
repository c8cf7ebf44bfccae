"""Runs a checkpoint in meshtrain and in transformers."""

import itertools

import jax
import numpy as np
import torch
import transformers

from meshtrain.data.rows.packing import make_rows
from meshtrain.training.model.weights import trained_variables
from tests.helpers import make_run, teacher_forced

AUTO_CLASSES = {
    "bert": transformers.AutoModelForMaskedLM,
    "t5": transformers.AutoModelForSeq2SeqLM,
    "lm": transformers.AutoModelForCausalLM,
}


def load(config, name):
    model, report = AUTO_CLASSES[config].from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    return model.eval()


@torch.no_grad()
def their_logits(model, ids):
    extra = {"labels": torch.tensor([ids[::-1]])} if model.config.is_encoder_decoder else {}
    return model(torch.tensor([ids]), **extra).logits[0].numpy()


def our_logits(config, name, ids, devices=1, **settings):
    """For T5 the targets are the ids reversed."""
    example = {"inputs": ids, "targets": ids[::-1]} if config == "t5" else {"targets": ids}
    lengths = {feature: len(ids) + 3 for feature in example}
    run = make_run(
        f"configs/{config}.gin",
        devices=devices,
        PRETRAINED=name,
        TASK_FEATURE_LENGTHS=lengths,
        **settings,
    )

    def method(batch):
        if config == "bert":
            return run.model.head(run.model.encode(batch.tokens("targets"), batch), batch)
        return teacher_forced(run.model, batch)[0]

    graph, logits = run.definition.build(method, run.model.features(), 2, training=False)
    rows = make_rows([example] * 2, run.model.features(), run.corpus.encoder.token_ids)
    values = run.lowering.with_graph(graph).compile(logits)(trained_variables(run.loaded)[1], rows)
    return jax.device_get(values)[1, : len(ids), : run.corpus.encoder.token_ids.size]


def relative_error(ours, theirs):
    return np.abs(ours - theirs).max() / np.abs(theirs).max()


def their_greedy(config, model, tokenizer, prompt, new_tokens, **options):
    inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    ids = model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False, **options)[0]
    new = ids[1:] if config == "t5" else ids[inputs["input_ids"].shape[1] :]
    stops = np.ravel(model.generation_config.eos_token_id).tolist() + [tokenizer.eos_token_id]
    new = list(itertools.takewhile(lambda token: token not in stops, new.tolist()))
    return tokenizer.decode(new, skip_special_tokens=False, clean_up_tokenization_spaces=False)
