"""The seldom used ways onto several meshes: submeshes, and a device for each operation."""
