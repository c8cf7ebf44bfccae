"""All that imports TensorFlow. It is imported only when a task is read."""
