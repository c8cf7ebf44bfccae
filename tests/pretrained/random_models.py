"""Saves a small random model of each family with transformers."""

import copy

import tokenizers
import torch
import transformers

from tests.helpers import WORDS
from tests.pretrained.comparison import AUTO_CLASSES

SIZES = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
ENDS = {"bos_token_id": 1, "eos_token_id": 1}
T5 = {"vocab_size": 20, "d_model": 16, "num_layers": 2, "num_heads": 2, "d_kv": 4, "d_ff": 24}
CONFIGS = {
    "bert": ("bert", transformers.BertConfig(**SIZES, intermediate_size=24)),
    "t5": ("t5", transformers.T5Config(**T5, num_decoder_layers=1, decoder_start_token_id=0)),
    "gpt2": ("lm", transformers.GPT2Config(**SIZES, **ENDS)),
    "gpt_neo": (
        "lm",
        transformers.GPTNeoConfig(
            **SIZES | {"num_hidden_layers": 4},
            **ENDS,
            window_size=5,
            attention_types=[[["global", "local"], 2]],
        ),
    ),
    "llama": (
        "lm",
        transformers.LlamaConfig(
            **SIZES,
            **ENDS,
            intermediate_size=24,
            num_key_value_heads=2,
            rope_parameters={"rope_type": "default", "rope_theta": 500.0},
        ),
    ),
}


def save_tokenizer(folder, extra_words=0):
    words = ["<pad>", "</s>", "[MASK]", *WORDS, *map(str, range(extra_words))]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "<pad>")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"eos_token": "</s>", "pad_token": "<pad>", "mask_token": "[MASK]"}
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)
    fast.save_pretrained(folder)
    return fast


def save_model(folder, family, changes=None, **options):
    config, settings = copy.deepcopy(CONFIGS[family])
    settings.update(changes or {})
    torch.manual_seed(0)
    model = AUTO_CLASSES[config].from_config(settings).eval()
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder, **options)
    return config, model, save_tokenizer(folder)
