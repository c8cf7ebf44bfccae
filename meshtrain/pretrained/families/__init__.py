"""The families that can be read and written. A weight that a model lacks is passed over."""

from collections.abc import Iterator

from meshtrain.pretrained.family import (
    Config,
    Family,
    Settings,
    Weight,
    inexpressible,
    linear,
    norm,
    table,
)

_COMMON = {
    "token_types": None,
    "gated": False,
    "scale_attention": True,
    "attention_windows": [None],
    "experts": None,
    "scale_hidden": False,
}
_GPT = _COMMON | {"norm": "layer", "norm_placement": "pre", "positions": "learned"}
_GENTLE = {"LEARNING_RATE": 5e-5, "WARMUP_STEPS": 20}
_DECODER_ATTENTION, _DECODER_MLP = "decoder/layer_{}/attention", "decoder/layer_{}/feed_forward"


def _projections(theirs: str, ours: str, names: str) -> Iterator[Weight]:
    for name, role in zip(names.split(), ("query", "key", "value", "output"), strict=True):
        yield from linear(f"{theirs}.{name}", f"{ours}/{role}")


def _bert_weights() -> Iterator[Weight]:
    layer, ours = "bert.encoder.layer.{}", "encoder/layer_{}"
    yield table("bert.embeddings.word_embeddings", "embedding")
    yield table("bert.embeddings.position_embeddings", "encoder/position_embedding")
    yield table("bert.embeddings.token_type_embeddings", "encoder/token_type_embedding")
    yield from norm("bert.embeddings.LayerNorm", "encoder/norm")
    names = "self.query self.key self.value output.dense"
    yield from _projections(f"{layer}.attention", f"{ours}/attention", names)
    yield from norm(f"{layer}.attention.output.LayerNorm", f"{ours}/attention/norm")
    yield from linear(f"{layer}.intermediate.dense", f"{ours}/feed_forward/up")
    yield from linear(f"{layer}.output.dense", f"{ours}/feed_forward/down")
    yield from norm(f"{layer}.output.LayerNorm", f"{ours}/feed_forward/norm")
    yield from linear("bert.pooler.dense", "pooler")
    yield from linear("classifier", "classifier")
    yield from linear("cls.predictions.transform.dense", "masked_lm/transform")
    yield from norm("cls.predictions.transform.LayerNorm", "masked_lm/norm")
    yield Weight("cls.predictions.bias", ("masked_lm/bias",))


BERT = Family(
    model_type="bert",
    architectures={"MaskedLM": "BertForMaskedLM", "Classifier": "BertForSequenceClassification"},
    renamed={
        "vocab_size": ("vocab_size", 30522),
        "num_hidden_layers": ("num_layers", 12),
        "hidden_size": ("d_model", 768),
        "num_attention_heads": ("num_heads", 12),
        "intermediate_size": ("d_ff", 3072),
        "hidden_act": ("activation", "gelu"),
        "max_position_embeddings": ("max_positions", 512),
        "type_vocab_size": ("token_types", 2),
        "layer_norm_eps": ("norm_epsilon", 1e-12),
    },
    fixed=_GPT | {"norm_placement": "post", "biases": "all", "tied": True},
    required={
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "tie_word_embeddings": True,
    },
    weights=list(_bert_weights()),
    read=lambda config, settings: {},
    write=lambda settings: {},
    prefix="bert.",
    fine_tuning=_GENTLE,
)


def _t5_weights() -> Iterator[Weight]:
    yield table("shared", "embedding")
    yield table("lm_head", "output_embedding")
    attentions = {"attention": "SelfAttention", "cross_attention": "EncDecAttention"}
    for stack, roles in (("encoder", ["attention"]), ("decoder", list(attentions))):
        bias = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"
        yield table(bias, f"{stack}/relative_bias")
        yield from norm(f"{stack}.final_layer_norm", f"{stack}/norm")
        for index, role in enumerate([*roles, "feed_forward"]):
            theirs, ours = f"{stack}.block.{{}}.layer.{index}", f"{stack}/layer_{{}}/{role}"
            yield from norm(f"{theirs}.layer_norm", f"{ours}/norm")
            if role in attentions:
                yield from _projections(f"{theirs}.{attentions[role]}", ours, "q k v o")
        yield from linear(f"{theirs}.DenseReluDense.wi", f"{ours}/up")
        yield from linear(f"{theirs}.DenseReluDense.wi_0", f"{ours}/gate")
        yield from linear(f"{theirs}.DenseReluDense.wi_1", f"{ours}/linear")
        yield from linear(f"{theirs}.DenseReluDense.wo", f"{ours}/down")


def _read_t5(config: Config, settings: Settings) -> Settings:
    projection = config.get("feed_forward_proj", "relu")
    # Version 1.0 ties and scales; 1.1 does neither. transformers 5 calls both tied, and leaves the
    # presence of an output table to tell them apart.
    scaled = config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True))
    return {
        "gated": projection.startswith("gated-"),
        "activation": "gelu_new"
        if projection == "gated-gelu"
        else projection.removeprefix("gated-"),
        "num_decoder_layers": settings["num_decoder_layers"] or settings["num_layers"],
        "scale_hidden": scaled,
        "tied": scaled or not config["has_output_table"],
    }


def _write_t5(settings: Settings) -> Config:
    projection = "gated-" * settings["gated"] + settings["activation"]
    return {
        "feed_forward_proj": projection.replace("gated-gelu_new", "gated-gelu"),
        "tie_word_embeddings": settings["scale_hidden"],
    }


T5 = Family(
    model_type="t5",
    architectures={"EncoderDecoder": "T5ForConditionalGeneration"},
    renamed={
        "vocab_size": ("vocab_size", 32128),
        "num_layers": ("num_layers", 6),
        "num_decoder_layers": ("num_decoder_layers", None),
        "d_model": ("d_model", 512),
        "num_heads": ("num_heads", 8),
        "d_kv": ("d_kv", 64),
        "d_ff": ("d_ff", 2048),
        "relative_attention_num_buckets": ("relative_buckets", 32),
        "relative_attention_max_distance": ("relative_max_distance", 128),
        "layer_norm_epsilon": ("norm_epsilon", 1e-6),
    },
    fixed=_COMMON
    | {"norm": "rms", "norm_placement": "pre", "positions": "relative"}
    | {"biases": "none", "scale_attention": False},
    required={"decoder_start_token_id": 0},
    weights=list(_t5_weights()),
    read=_read_t5,
    write=_write_t5,
    prefix="",
    fine_tuning=_GENTLE
    | {"LEARNING_RATE": 3e-4, "TASK_FEATURE_LENGTHS": {"inputs": 128, "targets": 128}},
)


def _gpt_weights(attention: Iterator[Weight], transposed: bool) -> Iterator[Weight]:
    yield table("transformer.wte", "embedding")
    yield table("transformer.wpe", "decoder/position_embedding")
    yield table("lm_head", "output_embedding")
    yield from norm("transformer.ln_f", "decoder/norm")
    yield from norm("transformer.h.{}.ln_1", f"{_DECODER_ATTENTION}/norm")
    yield from attention
    yield from norm("transformer.h.{}.ln_2", f"{_DECODER_MLP}/norm")
    yield from linear("transformer.h.{}.mlp.c_fc", f"{_DECODER_MLP}/up", transposed=transposed)
    yield from linear("transformer.h.{}.mlp.c_proj", f"{_DECODER_MLP}/down", transposed=transposed)


def _gpt2_attention() -> Iterator[Weight]:
    fused = (f"{_DECODER_ATTENTION}/{role}" for role in ("query", "key", "value"))
    yield from linear("transformer.h.{}.attn.c_attn", *fused, transposed=False)
    yield from linear(
        "transformer.h.{}.attn.c_proj", f"{_DECODER_ATTENTION}/output", transposed=False
    )


def _read_gpt(config: Config, settings: Settings) -> Settings:
    return {"d_ff": settings["d_ff"] or 4 * settings["d_model"]}


_GPT_KEYS = {
    "vocab_size": ("vocab_size", 50257),
    "activation_function": ("activation", "gelu_new"),
    "layer_norm_epsilon": ("norm_epsilon", 1e-5),
    "tie_word_embeddings": ("tied", True),
}

GPT2 = Family(
    model_type="gpt2",
    architectures={"LanguageModel": "GPT2LMHeadModel"},
    renamed=_GPT_KEYS
    | {
        "n_layer": ("num_layers", 12),
        "n_embd": ("d_model", 768),
        "n_head": ("num_heads", 12),
        "n_inner": ("d_ff", None),
        "n_positions": ("max_positions", 1024),
        "scale_attn_weights": ("scale_attention", True),
    },
    fixed=_GPT | {"biases": "all"},
    required={"scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    weights=list(_gpt_weights(_gpt2_attention(), transposed=False)),
    read=_read_gpt,
    write=lambda settings: {},
    prefix="transformer.",
    fine_tuning=_GENTLE,
)


def _read_neo(config: Config, settings: Settings) -> Settings:
    runs = config.get("attention_types") or [[["global", "local"], 12]]
    kinds = [kind for pattern, count in runs for kind in pattern * count]
    if len(kinds) != settings["num_layers"] or set(kinds) - {"global", "local"}:
        raise inexpressible("attention_types", runs, "'global' or 'local' for each layer")
    period = next(n for n in range(1, len(kinds) + 1) if kinds[:n] * (len(kinds) // n) == kinds)
    windows = [
        config.get("window_size", 256) if kind == "local" else None for kind in kinds[:period]
    ]
    return _read_gpt(config, settings) | {"attention_windows": windows}


def _write_neo(settings: Settings) -> Config:
    windows = settings["attention_windows"]
    pattern = ["local" if window else "global" for window in windows]
    return {
        "attention_types": [[pattern, settings["num_layers"] // len(pattern)]],
        "window_size": next(filter(None, windows), 256),
    }


_NEO_ATTENTION = _projections(
    "transformer.h.{}.attn.attention", _DECODER_ATTENTION, "q_proj k_proj v_proj out_proj"
)
GPT_NEO = Family(
    model_type="gpt_neo",
    architectures={"LanguageModel": "GPTNeoForCausalLM"},
    renamed=_GPT_KEYS
    | {
        "num_layers": ("num_layers", 24),
        "hidden_size": ("d_model", 2048),
        "num_heads": ("num_heads", 16),
        "intermediate_size": ("d_ff", None),
        "max_position_embeddings": ("max_positions", 2048),
    },
    fixed=_GPT | {"biases": "except_qkv", "scale_attention": False},
    required={},
    weights=list(_gpt_weights(_NEO_ATTENTION, transposed=True)),
    read=_read_neo,
    write=_write_neo,
    prefix="transformer.",
    fine_tuning=_GENTLE,
)


def _llama_weights() -> Iterator[Weight]:
    layer = "model.layers.{}"
    yield table("model.embed_tokens", "embedding")
    yield table("lm_head", "output_embedding")
    yield from norm("model.norm", "decoder/norm")
    yield from norm(f"{layer}.input_layernorm", f"{_DECODER_ATTENTION}/norm")
    yield from _projections(f"{layer}.self_attn", _DECODER_ATTENTION, "q_proj k_proj v_proj o_proj")
    yield from norm(f"{layer}.post_attention_layernorm", f"{_DECODER_MLP}/norm")
    for theirs, ours in (("gate", "gate"), ("up", "linear"), ("down", "down")):
        yield from linear(f"{layer}.mlp.{theirs}_proj", f"{_DECODER_MLP}/{ours}")


def _read_llama(config: Config, settings: Settings) -> Settings:
    key = "rope_parameters" if config.get("rope_parameters") else "rope_scaling"
    rope = config.get(key) or {}
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        raise inexpressible(key, rope, "only unscaled rotary positions")
    return {"rotary_base": rope.get("rope_theta", settings["rotary_base"])}


LLAMA = Family(
    model_type="llama",
    architectures={"LanguageModel": "LlamaForCausalLM"},
    renamed={
        "vocab_size": ("vocab_size", 32000),
        "num_hidden_layers": ("num_layers", 32),
        "hidden_size": ("d_model", 4096),
        "num_attention_heads": ("num_heads", 32),
        "num_key_value_heads": ("num_kv_heads", None),
        "head_dim": ("d_kv", None),
        "intermediate_size": ("d_ff", 11008),
        "hidden_act": ("activation", "silu"),
        "max_position_embeddings": ("max_positions", 2048),
        "rms_norm_eps": ("norm_epsilon", 1e-6),
        "rope_theta": ("rotary_base", 10_000.0),
        "tie_word_embeddings": ("tied", False),
    },
    fixed=_COMMON
    | {"norm": "rms", "norm_placement": "pre", "positions": "rotary"}
    | {"biases": "none", "gated": True},
    required={"attention_bias": False, "mlp_bias": False},
    weights=list(_llama_weights()),
    read=_read_llama,
    write=lambda settings: {},
    prefix="model.",
    fine_tuning=_GENTLE,
)

FAMILIES = {family.model_type: family for family in (BERT, T5, GPT2, GPT_NEO, LLAMA)}
