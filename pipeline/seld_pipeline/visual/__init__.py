"""Visual features, from one decoding pass over each video."""
