"""What the machines are, and their compilers."""
