"""Matrix products. `choice` picks among `dense`, `sparse`, `thin` and `bfloat16`."""
