"""Users' files: finding them, and reading each format."""
