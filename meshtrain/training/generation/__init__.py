"""Generation: many prompts through a few compiled programs.

engine.py       The scheduler, which gives each free slot of the batch to the next prompt
programs.py     The prefill, the decoding step, and the cache on the devices
sampling.py     From logits to a token
beam_search.py  Beam search
samples.py      A text that is being written, and when it ends
cache_check.py  Makes sure that a model with parts of the user's decodes as it was trained
"""
