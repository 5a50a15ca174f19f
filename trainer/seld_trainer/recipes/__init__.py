"""Recipes: one TOML file for each built-in model, and the settings classes that they are read into."""
