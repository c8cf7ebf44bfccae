"""One update: loss terms, optimizers, their state and the loss scale."""
