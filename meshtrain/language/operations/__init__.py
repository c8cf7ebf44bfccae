"""The operations that a graph is made of."""
