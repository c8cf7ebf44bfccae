"""How plans are told to the user."""
