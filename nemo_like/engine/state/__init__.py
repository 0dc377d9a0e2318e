"""What training changes: weights, optimizer state and their checkpoints."""
