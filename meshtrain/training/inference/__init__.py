"""Evaluation, prediction and scoring."""
