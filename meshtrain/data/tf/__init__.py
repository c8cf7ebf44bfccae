"""All that imports TensorFlow. It is imported only when a task is read."""

import tensorflow

# TensorFlow only reads data. The accelerators' memory is JAX's.
tensorflow.config.set_visible_devices([], "GPU")
