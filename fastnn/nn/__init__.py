"""The model: its state, its data checks and its training loop."""
