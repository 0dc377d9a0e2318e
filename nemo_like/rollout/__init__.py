"""Sampling groups of completions and scoring them, for any algorithm that learns from rewards."""
