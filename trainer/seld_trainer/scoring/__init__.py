"""The official DCASE metrics, from per-recording counts. Independent of torch, the corpus, the cache and runs."""
