"""A corpus: recordings, splits and classes, discovered in directories or listed in a manifest."""
