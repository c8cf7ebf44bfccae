"""Finds the text model in the config of a model that also sees images or hears sound."""

from typing import Any

from meshtrain.pretrained.families import FAMILIES
from meshtrain.pretrained.family import Config

# What transformers needs beside the weights in order to read an image or a sound.
PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
# On text alone, the three axes of their positions agree, and these are just their families.
_SAME_ON_TEXT = {"qwen2_vl": "qwen2", "qwen2_5_vl": "qwen2", "qwen3_vl": "qwen3"}
_OF_IMAGES = ("vision_config", "perceiver_config", "pixel_shuffle_factor")
_TIED = "tie_word_embeddings"


def is_multimodal(config: Config) -> bool:
    return bool(config.get("text_config") or config.get("vision_config"))


def text_config(config: Config, has_output_table: bool) -> dict[str, Any]:
    """The config itself, unless it is multimodal."""
    if not is_multimodal(config):
        return dict(config)
    text = dict(config.get("text_config") or config)  # An older Qwen has one flat config.
    text = {key: value for key, value in text.items() if key not in _OF_IMAGES}
    kind = str(text.get("model_type") or config.get("model_type")).removesuffix("_text")
    kind = _SAME_ON_TEXT.get(kind, kind)
    text["model_type"] = f"{kind}_text" if f"{kind}_text" in FAMILIES else kind
    if config.get("model_type") == "gemma3":  # Only its text class applies the cap.
        text["final_logit_softcapping"] = None
    # Their outer classes differ in the default, which the files show.
    return text | {_TIED: not has_output_table or bool(config.get(_TIED, text.get(_TIED)))}


def text_module(config: Config) -> str:
    """The name of the text model's body within their class."""
    if not is_multimodal(config):
        return "model"
    is_smol = config.get("model_type") in ("idefics3", "smolvlm")
    return "model.text_model" if is_smol else "model.language_model"


def with_text_settings(config: Config, settings: Config) -> dict[str, Any]:
    """The config with these keys replaced, in its text model's too."""
    text = {"text_config": config["text_config"] | settings} if config.get("text_config") else {}
    return {**config, **settings, **text}
