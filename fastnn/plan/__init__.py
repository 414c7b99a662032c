"""Layers, lowered to fused steps over flat buffers. Plain Python that both back ends read."""
