"""A checked job, the training loop, validation and resuming."""
