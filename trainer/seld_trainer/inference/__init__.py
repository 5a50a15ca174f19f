"""Running trained models over whole recordings, alone or as an ensemble."""
