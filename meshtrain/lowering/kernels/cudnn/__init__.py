"""cuDNN's fused attention, for NVIDIA's GPUs."""
