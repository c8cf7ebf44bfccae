"""Models of text, their output heads, and decoding."""
