"""SmolLM3: Llama in which some layers have no positions."""

from meshtrain.pretrained.families import llama
from meshtrain.pretrained.families.parts import decoder, windows
from meshtrain.pretrained.families.parts.rope import rope
from meshtrain.pretrained.family import Config, Conversion, Settings, inexpressible


def _read(config: Config, settings: Settings) -> Settings:
    usual = windows.all_but_every(config.get("no_rope_layer_interval", 4), settings)
    given = config.get("no_rope_layers") or usual  # Despite its name, 1 is a layer that has them.
    if len(given) < len(usual):
        raise inexpressible("no_rope_layers", given, "an entry for each layer")
    has_rotary = list(map(bool, given[: len(usual)]))
    window, uses_it = config.get("sliding_window"), bool(config.get("use_sliding_window"))
    return {
        "rotary_layers": windows.shortest_pattern(has_rotary),
        **windows.read_layer_types(config, window, [uses_it and not x for x in has_rotary]),
    }


def _write(settings: Settings) -> Config:
    return {
        "no_rope_layers": list(map(int, windows.each_layer(settings, "rotary_layers"))),
        "use_sliding_window": any(settings["attention_windows"]),
        **windows.write_layer_types(settings),
    }


FAMILY = decoder.family(
    "smollm3",
    "SmolLM3ForCausalLM",
    {
        "vocab_size": 128256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "tie_word_embeddings": True,
    },
    ignored=["max_window_layers", "pretraining_tp"],
    conversions=[rope(2e6), llama.BIASES, Conversion(_read, _write)],
)
