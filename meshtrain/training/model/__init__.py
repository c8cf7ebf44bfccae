"""A model with its weights."""
