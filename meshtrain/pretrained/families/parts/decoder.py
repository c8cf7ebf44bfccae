"""What Llama and the families after it share: a rotary, gated, pre-norm decoder."""

from collections.abc import Iterator
from typing import Any, TypeVar

from meshtrain.pretrained.families.parts import shared
from meshtrain.pretrained.families.parts.shared import attention, linear, rms_norm, table
from meshtrain.pretrained.family import Config, Conversion, Family, Settings, Weight

LAYER = "model.layers.{}"

_Part = TypeVar("_Part")

_RENAMED = {
    "vocab_size": ("vocab_size", 32000),
    "num_hidden_layers": ("num_layers", 32),
    "hidden_size": ("d_model", 4096),
    "num_attention_heads": ("num_heads", 32),
    "head_dim": ("d_kv", None),
    "intermediate_size": ("d_ff", 11008),
    "hidden_act": ("activation", "silu"),
    "max_position_embeddings": ("max_positions", 2048),
    "rms_norm_eps": ("norm_epsilon", 1e-6),
    "tie_word_embeddings": ("tied", False),
}
_FIXED = shared.PLAIN_TRANSFORMER | {
    "norm": "rms",
    "norm_placement": "pre",
    "positions": "rotary",
    "biases": "none",
    "gated": True,
}

ATTENTION_BIAS = Conversion(
    read=lambda config, _: {"biases": "attention" if config.get("attention_bias") else "none"},
    write=lambda settings: {"attention_bias": settings["biases"] == "attention"},
)


def part_or_default(part: Any, kind: type[_Part]) -> _Part:
    """What to write for a part. One of another class then fails to read back."""
    return part if isinstance(part, kind) else kind()


def family(
    model_type: str,
    architecture: str,
    defaults: Config,
    fixed: Settings | None = None,
    **fields: Any,
) -> Family:
    """A family that differs from Llama's plainest form only as these say.

    Args:
        defaults: What their config means by a key that it leaves out, where that is not Llama's.
        fixed: More settings that all its models have.
        **fields: More fields of `Family`.
    """
    kv_heads = Conversion(  # A null is as many as the query heads, whatever the default.
        read=lambda config, _: {
            "num_kv_heads": config.get("num_key_value_heads", defaults.get("num_key_value_heads"))
        },
        write=lambda settings: {"num_key_value_heads": settings["num_kv_heads"]},
    )
    renamed = {key: (ours, defaults.get(key, usual)) for key, (ours, usual) in _RENAMED.items()}
    return Family(
        model_type=model_type,
        architectures={"LanguageModel": architecture},
        renamed=renamed,
        fixed=_FIXED | (fixed or {}),
        without_effect=shared.RELATIVE_POSITION_SETTINGS,
        conversions=[kv_heads, *fields.pop("conversions")],
        weights=list(fields.pop("weights", weights())),
        prefix="model.",
        fine_tuning=shared.GENTLE_FINE_TUNING,
        **fields,
    )


def weights(feed_forward_norm: str = "post_attention_layernorm") -> Iterator[Weight]:
    """Every tensor that such a decoder may have, but for experts."""
    yield table("model.embed_tokens", "embedding")
    yield table("lm_head", "output_embedding")
    yield from rms_norm("model.norm", "decoder/norm")

    theirs, ours = f"{LAYER}.self_attn", shared.DECODER_ATTENTION
    projections = "q_proj", "k_proj", "v_proj", "o_proj"
    yield from rms_norm(f"{LAYER}.input_layernorm", f"{ours}/norm")
    yield from attention(theirs, ours, projections, qkv_bias=True, output_bias=True)
    yield from rms_norm(f"{theirs}.q_norm", f"{ours}/query_norm")
    yield from rms_norm(f"{theirs}.k_norm", f"{ours}/key_norm")

    yield from rms_norm(f"{LAYER}.{feed_forward_norm}", f"{shared.DECODER_FEED_FORWARD}/norm")
    yield from network(f"{LAYER}.mlp", shared.DECODER_FEED_FORWARD)


def output_norms() -> Iterator[Weight]:
    """The norms on the outputs of the sublayers."""
    attention, feed_forward = shared.DECODER_ATTENTION, shared.DECODER_FEED_FORWARD
    yield from rms_norm(f"{LAYER}.post_attention_layernorm", f"{attention}/output_norm")
    yield from rms_norm(f"{LAYER}.post_feedforward_layernorm", f"{feed_forward}/output_norm")


def network(theirs: str, ours: str) -> Iterator[Weight]:
    """A gated feed-forward network."""
    yield from linear(f"{theirs}.gate_proj", f"{ours}/gate", bias=True)
    yield from linear(f"{theirs}.up_proj", f"{ours}/linear", bias=True)
    yield from linear(f"{theirs}.down_proj", f"{ours}/down", bias=True)
