"""Estimates of a job's memory and time, for task=plan and for automatic sizes."""
