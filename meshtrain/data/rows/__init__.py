"""Numbered rows, and the stream that reads them."""
