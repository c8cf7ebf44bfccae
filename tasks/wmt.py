"""WMT14 translation (Bojar et al., 2014) as pairs, worded as for T5: `wmt14_en_de` and so on."""

import functools
from collections.abc import Mapping

import seqio
import tensorflow as tf

from meshtrain.data.metrics import bleu

_LANGUAGES = {
    "en": "English",
    "cs": "Czech",
    "de": "German",
    "fr": "French",
    "hi": "Hindi",
    "ru": "Russian",
}


@seqio.map_over_dataset
def as_pair(
    example: Mapping[str, tf.Tensor], from_language: str, to_language: str
) -> dict[str, tf.Tensor]:
    """A TFDS example as `translate English to German: ...` and its translation."""
    instruction = f"translate {_LANGUAGES[from_language]} to {_LANGUAGES[to_language]}: "
    return {"inputs": instruction + example[from_language], "targets": example[to_language]}


def _register_both_directions(language: str) -> None:
    """Registers the tasks from English to `language` and back, which share one TFDS data set."""
    for from_language, to_language in (("en", language), (language, "en")):
        seqio.TaskRegistry.add(
            f"wmt14_{from_language}_{to_language}",
            seqio.TfdsDataSource(
                f"wmt14_translate/{language}-en:1.0.0", splits=["train", "validation", "test"]
            ),
            output_features={},
            preprocessors=[
                functools.partial(as_pair, from_language=from_language, to_language=to_language)
            ],
            metric_fns=[bleu],
        )


for _language in _LANGUAGES:
    if _language != "en":
        _register_both_directions(_language)
