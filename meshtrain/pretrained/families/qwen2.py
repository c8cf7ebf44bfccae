"""Qwen 2 and 2.5: biases on the queries, keys and values, and perhaps a window in late layers."""

from meshtrain.pretrained.families.parts import decoder, windows
from meshtrain.pretrained.families.parts.rope import rope
from meshtrain.pretrained.family import Config, Conversion, Settings

DEFAULTS = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
}


def window_in_use(config: Config) -> int | None:
    window = config.get("sliding_window", 4096)
    return window if config.get("use_sliding_window") else None


def _read_windows(config: Config, settings: Settings) -> Settings:
    first_local = config.get("max_window_layers", 28)
    is_local = [layer >= first_local for layer in range(settings["num_layers"])]
    return windows.read_layer_types(config, window_in_use(config), is_local)


def _write_windows(settings: Settings) -> Config:
    each, window = windows.each_layer(settings), windows.first_window(settings)
    return {
        **windows.write_layer_types(settings),
        "use_sliding_window": window is not None,
        "max_window_layers": each.index(window) if window else len(each),
    }


WINDOWS = Conversion(_read_windows, _write_windows)

FAMILY = decoder.family(
    "qwen2", "Qwen2ForCausalLM", DEFAULTS, {"biases": "qkv"}, conversions=[rope(10_000.0), WINDOWS]
)
