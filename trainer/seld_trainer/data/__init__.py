"""From the cache to batches: cutting clips and augmenting them."""
