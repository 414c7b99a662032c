"""From the user's arrays to batches: checked, streamed if large, and shared among ranks."""
