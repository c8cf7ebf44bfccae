"""The step, the loops, optimizers, checkpoints and reporting."""
