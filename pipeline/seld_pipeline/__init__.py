"""From a corpus to the cache: audio and visual features, their scheduling, corpus checks and scene synthesis."""
