"""The plain reference that task=verify compares a job with."""
