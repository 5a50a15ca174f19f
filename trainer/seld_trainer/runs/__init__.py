"""Runs: their records, data splits, leak checks and stored results."""
