"""The `meshtrain` command: its flags, and the reading and checking of gin."""
