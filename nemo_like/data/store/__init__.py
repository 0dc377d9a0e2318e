"""The cache of tokenised rows, mixtures of them, and their order."""
