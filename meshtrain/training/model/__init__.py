"""A model as a value: how it is built, where it lies, and where its weights come from."""
