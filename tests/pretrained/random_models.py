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
    "roberta": (
        "bert",
        transformers.RobertaConfig(
            **SIZES, intermediate_size=24, pad_token_id=2, type_vocab_size=1
        ),
    ),
    "distilbert": (
        "bert",
        transformers.DistilBertConfig(vocab_size=20, dim=16, n_layers=2, n_heads=4, hidden_dim=24),
    ),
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

# Today's families, with unusual values for each option. Every window is shorter than the inputs.
DECODER = SIZES | ENDS | {"intermediate_size": 24, "num_key_value_heads": 2, "pad_token_id": None}
DECODER |= {"head_dim": 6, "rms_norm_eps": 1e-3, "max_position_embeddings": 64}
GEMMA = DECODER | {"sliding_window": 5, "query_pre_attn_scalar": 3, "final_logit_softcapping": 2.0}
SHORT = {"original_max_position_embeddings": 16}
LLAMA_3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 0.5, "high_freq_factor": 3.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "beta_fast": 2.0, "beta_slow": 0.25, **SHORT}
LINEAR = {"rope_type": "linear", "factor": 3.0}
BASE = {"rope_theta": 50.0}
LOCAL, GLOBAL = "sliding_attention", "full_attention"
DECODERS = {
    "llama3": transformers.LlamaConfig(
        **DECODER, rope_parameters=LLAMA_3 | SHORT | BASE, attention_bias=True, mlp_bias=True
    ),
    "mistral": transformers.MistralConfig(
        **DECODER, sliding_window=4, rope_parameters=LINEAR | BASE
    ),
    "mixtral": transformers.MixtralConfig(
        **DECODER, num_local_experts=4, num_experts_per_tok=3, sliding_window=6
    ),
    "qwen2": transformers.Qwen2Config(
        **DECODER | {"num_hidden_layers": 3},
        use_sliding_window=True,
        sliding_window=3,
        max_window_layers=1,
        tie_word_embeddings=True,
        rope_parameters=YARN | BASE,
    ),
    "qwen3": transformers.Qwen3Config(
        **DECODER, attention_bias=True, rope_parameters=YARN | BASE | {"attention_factor": 1.5}
    ),
    "qwen3_moe": transformers.Qwen3MoeConfig(
        **DECODER, num_experts=6, num_experts_per_tok=4, moe_intermediate_size=12
    ),
    "gemma2": transformers.Gemma2Config(
        **GEMMA | {"num_hidden_layers": 3}, attn_logit_softcapping=1.5
    ),
    "gemma3": transformers.Gemma3TextConfig(
        **GEMMA | {"num_hidden_layers": 5},
        layer_types=[LOCAL, LOCAL, GLOBAL, LOCAL, LOCAL],
        rope_parameters={GLOBAL: LINEAR | BASE, LOCAL: {"rope_type": "default", "rope_theta": 9.0}},
    ),
}
NOT_IN_THE_FIRST = {"first_k_dense_replace": 1, "num_hidden_layers": 3, "n_shared_experts": 2}
SIGMOID = NOT_IN_THE_FIRST | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2}
SIGMOID |= {"num_experts_per_tok": 3, "moe_intermediate_size": 12, "routed_scaling_factor": 1.7}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 10, "v_head_dim": 5, "qk_rope_head_dim": 4}
LATENT |= {"qk_nope_head_dim": 6, "head_dim": 4}
HYBRID = DECODER | {"head_dim": 8, "linear_conv_kernel_dim": 3, "linear_key_head_dim": 6}
HYBRID |= {"linear_value_head_dim": 5, "linear_num_key_heads": 2, "linear_num_value_heads": 6}
HYBRID |= {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5} | BASE}
GEMMA_4 = DECODER | {"sliding_window": 5, "global_head_dim": 12, "vocab_size_per_layer_input": 20}
PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.5, "factor": 2.0}
UNSCALED = {"rope_type": "default", "rope_theta": 9.0}
RECURRENT = "linear_attention"
DECODERS |= {
    "qwen3_5": transformers.Qwen3_5TextConfig(
        **copy.deepcopy(HYBRID) | {"num_hidden_layers": 4},
        layer_types=[RECURRENT, RECURRENT, GLOBAL, RECURRENT],
        attention_bias=True,
    ),
    "qwen3_5_moe": transformers.Qwen3_5MoeTextConfig(
        **copy.deepcopy(HYBRID),
        layer_types=[RECURRENT, GLOBAL],
        num_experts=6,
        num_experts_per_tok=3,
        moe_intermediate_size=12,
        shared_expert_intermediate_size=14,
    ),
    "gemma4": transformers.Gemma4TextConfig(
        **GEMMA_4 | {"num_hidden_layers": 6},
        layer_types=[LOCAL, GLOBAL] * 3,
        hidden_size_per_layer_input=6,
        num_kv_shared_layers=3,
        use_double_wide_mlp=True,
        final_logit_softcapping=2.0,
        rope_parameters={GLOBAL: PROPORTIONAL | BASE, LOCAL: dict(UNSCALED)},
    ),
    "gemma4_moe": transformers.Gemma4TextConfig(
        **GEMMA_4 | {"num_key_value_heads": 4},
        layer_types=[LOCAL, GLOBAL],
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        num_global_key_value_heads=2,
        enable_moe_block=True,
        num_experts=4,
        top_k_experts=2,
        moe_intermediate_size=12,
    ),
    "gpt_oss": transformers.GptOssConfig(
        **DECODER | {"num_hidden_layers": 3},
        num_local_experts=4,
        num_experts_per_tok=2,
        sliding_window=4,
        swiglu_alpha=1.3,
        swiglu_limit=0.8,
        rope_parameters=YARN | BASE | {"truncate": False},
    ),
    "deepseek_v3": transformers.DeepseekV3Config(
        **DECODER | SIGMOID | LATENT,
        q_lora_rank=12,
        attention_bias=True,
        rope_parameters=YARN | BASE | {"mscale": 1.2, "mscale_all_dim": 0.7},
    ),
    "moonlight": transformers.DeepseekV3Config(
        **DECODER | SIGMOID | LATENT, q_lora_rank=None, rope_interleave=False, norm_topk_prob=False
    ),
    "glm4_moe": transformers.Glm4MoeConfig(
        **DECODER | SIGMOID | {"head_dim": 8}, use_qk_norm=True, attention_bias=True
    ),
    "ministral3": transformers.Ministral3Config(
        **DECODER,
        rope_parameters=YARN
        | BASE
        | {"original_max_position_embeddings": 4, "llama_4_scaling_beta": 0.4},
    ),
    "phi3": transformers.Phi3Config(
        **DECODER | {"hidden_size": 32, "head_dim": 8},
        original_max_position_embeddings=12,
        sliding_window=7,
        rope_parameters={"rope_type": "longrope", "partial_rotary_factor": 0.75, **BASE}
        | {"short_factor": [1.0, 1.3, 1.9], "long_factor": [1.5, 3.0, 7.0]},
    ),
    "smollm3": transformers.SmolLM3Config(
        **DECODER | {"num_hidden_layers": 3},
        no_rope_layer_interval=2,
        use_sliding_window=True,
        sliding_window=4,
        mlp_bias=True,
    ),
    "olmo3": transformers.Olmo3Config(
        **DECODER,
        sliding_window=4,
        layer_types=[LOCAL, GLOBAL],
        rope_parameters={GLOBAL: YARN | BASE, LOCAL: dict(UNSCALED)},
    ),
}
CONFIGS |= {name: ("lm", config) for name, config in DECODERS.items()}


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


def randomize(model):
    saved = [x for name, x in model.named_buffers() if name.endswith(("_scalar", "_bias"))]
    for tensor in *model.parameters(), *saved:
        tensor.data += 0.3 * torch.randn_like(tensor)


def save_model(folder, family, changes=None, **options):
    config, settings = copy.deepcopy(CONFIGS[family])
    settings.update(changes or {})
    torch.manual_seed(0)
    model = AUTO_CLASSES[config].from_config(settings, attn_implementation="eager").eval()
    randomize(model)
    model.save_pretrained(folder, **options)
    return config, model, save_tokenizer(folder)
