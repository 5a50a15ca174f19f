"""Converts runs, checkpoints and results stored by earlier releases to the current format, once, at load."""
