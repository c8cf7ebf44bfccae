"""Public checkpoints in and out, in the format of Hugging Face transformers."""
