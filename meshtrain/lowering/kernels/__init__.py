"""The operations that XLA is not left to partition by itself."""
