"""From text to rows: vocabularies, objectives and packing."""
