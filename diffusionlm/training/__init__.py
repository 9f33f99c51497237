"""The training loop, optimiser and run state."""
