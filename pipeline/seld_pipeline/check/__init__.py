"""Corpus statistics and fault detection, for `seldkit.check`."""
