"""Objectives, on plain tensors and unaware of the parallel layout."""
