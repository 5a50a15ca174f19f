"""From the cache to scores: models, recipes, augmentation, training, scoring and reports."""
