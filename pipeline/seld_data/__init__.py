"""What the feature stage and the trainer share: corpora, events, geometry, feature definitions and the cache."""
