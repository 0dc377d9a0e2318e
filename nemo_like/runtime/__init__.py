"""Processes, the run directory and what a run reports."""
