"""The Transformer stack, and its parts."""
