"""Labelled FOA and MIC scenes from dry sounds, in simulated rooms or through measured responses."""
