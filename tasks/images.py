"""`mnist`, `fashion_mnist` and `cifar10`, from TFDS. Each is evaluated on its test split."""

import seqio

_TFDS_VERSIONS = {"mnist": "3.0.1", "fashion_mnist": "3.0.1", "cifar10": "3.0.2"}

for _name, _version in _TFDS_VERSIONS.items():
    seqio.TaskRegistry.add(
        _name,
        seqio.TfdsDataSource(
            f"{_name}:{_version}", splits={"train": "train", "validation": "test"}
        ),
        output_features={},
    )
