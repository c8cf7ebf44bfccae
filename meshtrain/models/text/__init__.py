"""Models of text, their output heads, and decoding.

text_model.py   What all share: the embedding, the encoder pass and the cross-entropy
bert.py         MaskedLM and Classifier
generative.py   LanguageModel and EncoderDecoder, and their cached decoding step
heads.py        From ids to vectors, and from hidden states to logits
decoding.py     Decoding: greedy decoding and sampling
beam_search.py  Beam search
stepping.py     What those two ask of a model
"""
