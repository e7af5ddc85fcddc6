"""The GEMMs of a layer that has only a few pairs of a token and an expert."""
