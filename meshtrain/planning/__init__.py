"""Hardware figures, and what a layout costs on them."""
