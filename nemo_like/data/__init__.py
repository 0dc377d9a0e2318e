"""Data files to tokenised samples and prompts, memory-mapped from a cache."""
