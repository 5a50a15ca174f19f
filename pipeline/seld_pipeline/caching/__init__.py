"""Planning, running and writing the feature cache, and looking after it."""
