"""The time of a step, read from the program that XLA's GPU compiler has scheduled."""
