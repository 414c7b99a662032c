"""Small training steps, in one kernel for each layer and direction and one for all the weights.

Such a step is bound by the latency of kernels that wait for each other, so each does as much as it
can before it waits for its predecessor, and then makes one trip to memory.
"""
