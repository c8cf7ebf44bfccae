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
def as_pair(example: Mapping[str, tf.Tensor], source: str, target: str) -> dict[str, tf.Tensor]:
    instruction = f"translate {_LANGUAGES[source]} to {_LANGUAGES[target]}: "
    return {"inputs": instruction + example[source], "targets": example[target]}


for _other in _LANGUAGES.keys() - {"en"}:
    for _source, _target in (("en", _other), (_other, "en")):
        seqio.TaskRegistry.add(
            f"wmt14_{_source}_{_target}",
            seqio.TfdsDataSource(
                f"wmt14_translate/{_other}-en:1.0.0", splits=["train", "validation", "test"]
            ),
            output_features={},
            preprocessors=[functools.partial(as_pair, source=_source, target=_target)],
            metric_fns=[bleu],
        )
