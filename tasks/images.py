"""`mnist`, `fashion_mnist` and `cifar10`, from TFDS. Each is evaluated on its test split."""

import seqio

for name in ("mnist:3.0.1", "fashion_mnist:3.0.1", "cifar10:3.0.2"):
    source = seqio.TfdsDataSource(name, splits={"train": "train", "validation": "test"})
    seqio.TaskRegistry.add(name.partition(":")[0], source, output_features={})
