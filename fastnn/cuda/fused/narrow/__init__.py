"""Training with all weights and a slab of rows' activations in each block's shared memory."""
