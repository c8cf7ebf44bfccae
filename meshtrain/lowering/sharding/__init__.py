"""Meshes and layout rules, their checks, and the JAX shardings that they give."""
