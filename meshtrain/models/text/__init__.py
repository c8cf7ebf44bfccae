"""Models of text, their output heads, and decoding.

text_model.py   What all share: the embedding, the encoder pass and the cross-entropy
bert.py         MaskedLM and Classifier
generative.py   LanguageModel and EncoderDecoder, with their prefill and their decoding step
heads.py        From ids to vectors, and from hidden states to logits
decoding.py     Decoding: the settings by which `training/generation/` chooses tokens
"""
