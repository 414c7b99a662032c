"""What `linear=True` adds to the networks: trends beyond the training range, and a blend."""
