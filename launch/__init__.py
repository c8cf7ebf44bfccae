"""The launch scripts, installed as `meshtrain_launch`."""
