"""The Transformer stack, and its parts.

    stack.py             Transformer: holds the parts below, and runs the layers
    sublayers.py         What one layer consists of
    block.py             TransformerBlock: the norms and residual connections of one layer
    mixers/              What lets tokens meet: attention and its variants, and gated DeltaNet
    feed_forward.py      FeedForward: the dense feed-forward network
    experts/             Routes tokens among many copies of that network
    rotary.py            Rotary: rotary positions, and their scaled variants
    layer_embeddings.py  An embedding for each layer

A part is a frozen dataclass that holds settings and no tensors. It reads the sizes and options in
config.py, and its layer's description and the stack's inputs in layer.py.
"""
