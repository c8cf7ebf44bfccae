"""Paths on a disk or in a bucket."""
