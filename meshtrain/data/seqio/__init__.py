"""All that imports TensorFlow. It is imported only when a task is read."""

import contextlib

import tensorflow

# TensorFlow only reads data. The accelerators' memory is JAX's. If a caller of `mt.train` has used
# TensorFlow already, its devices are settled, and stay so.
with contextlib.suppress(RuntimeError):
    tensorflow.config.set_visible_devices([], "GPU")
