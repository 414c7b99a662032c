"""The steps of a training, and all that surrounds them."""
