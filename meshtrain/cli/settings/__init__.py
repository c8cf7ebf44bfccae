"""Reads and checks gin files and flags, and makes an `Experiment` of them."""
