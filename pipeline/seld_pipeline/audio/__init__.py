"""Audio features, extracted block by block from one read of each recording."""
