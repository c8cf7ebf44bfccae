"""`c4_en`: the English C4 corpus (Raffel et al., 2020), as plain text."""

import functools

import seqio

seqio.TaskRegistry.add(
    "c4_en",
    seqio.TfdsDataSource("c4/en:3.1.0", splits=["train", "validation"]),
    output_features={},
    # Keeps the text, and drops the URL and the other fields.
    preprocessors=[functools.partial(seqio.preprocessors.rekey, key_map={"text": "text"})],
)
