"""`TRAIN_FILE`, tokenised once.

A store (`tokens.py`) holds every example's ids, and can be read at any place. It does not depend on
the sequence length. `writing.py` makes one, and its `recipe.py` says from what.
"""
