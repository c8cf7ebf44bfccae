"""gpt-oss: attention with sinks, and experts with biases and a clamped gate."""

from collections.abc import Iterator

from meshtrain.models import ClampedSwiGLU, Router, SinkAttention
from meshtrain.pretrained.families.parts import decoder, experts, rope, shared, windows
from meshtrain.pretrained.family import Config, Conversion, Settings, Weight

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def _read(config: Config, settings: Settings) -> Settings:
    count = config.get("num_local_experts", config.get("num_experts", 128))
    top_k = config.get("num_experts_per_tok", 4)
    return {
        **experts.read_experts(config, settings, count, top_k, True, router=Router(bias=True)),
        **rope.read_rope(config, settings, rope.parameters_of(config) or dict(_YARN), 150_000.0),
        "mlp": ClampedSwiGLU(config.get("swiglu_alpha", 1.702), config.get("swiglu_limit", 7.0)),
        "biases": "all" if config.get("attention_bias", True) else "except_attention",
    }


def _write(settings: Settings) -> Config:
    ours, mlp = (
        experts.experts_of(settings),
        decoder.part_or_default(settings["mlp"], ClampedSwiGLU),
    )
    return {
        **rope.write_rope(settings, rope_type="default"),
        "num_local_experts": ours.num_experts,
        "num_experts_per_tok": ours.top_k,
        "swiglu_alpha": mlp.alpha,
        "swiglu_limit": mlp.limit,
        "attention_bias": settings["biases"] == "all",
    }


def _weights() -> Iterator[Weight]:
    theirs, each = f"{decoder.LAYER}.mlp", experts.EACH
    yield from decoder.weights()
    yield Weight(f"{decoder.LAYER}.self_attn.sinks", (f"{shared.DECODER_ATTENTION}/sinks",))
    yield experts.router(f"{theirs}.router")
    yield Weight(f"{theirs}.router.bias", (f"{shared.DECODER_FEED_FORWARD}/router_bias",))
    for suffix, ours in ("", "kernel"), ("_bias", "bias"):
        both = f"{each}/gate/{ours}", f"{each}/linear/{ours}"
        yield Weight(f"{theirs}.experts.gate_up_proj{suffix}[{{}}]", both, take_turns="d_ff")
        yield Weight(f"{theirs}.experts.down_proj{suffix}[{{}}]", (f"{each}/down/{ours}",))


FAMILY = decoder.family(
    "gpt_oss",
    "GptOssForCausalLM",
    {
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
    },
    {"attention": SinkAttention()},
    ignored=["experts_per_token", "initial_context_length"],
    conversions=[windows.local_layers(period=2, default_window=128), Conversion(_read, _write)],
    weights=_weights(),
)
