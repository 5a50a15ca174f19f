"""A pretrained AudioSet tagger, and the beamformer that gives it one spectrogram per source direction.

Features and networks both use these modules, so they are in the shared layer. `network` and `beamformer` import torch,
and no other module of this package may import them.
"""
