"""Direction-of-arrival estimation without a model, for `seldkit.locate` and `seldkit.check`."""
