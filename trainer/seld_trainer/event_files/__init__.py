"""Scoring and exporting directories of label and prediction files."""
