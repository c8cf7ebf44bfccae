"""`TRAIN_FILE`: its sources, and the dataset that mixes them. Start at `dataset.py`."""
