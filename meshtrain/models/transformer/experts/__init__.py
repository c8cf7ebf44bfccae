"""A mixture of experts for a layer's feed-forward part: its routers and its shared experts."""
