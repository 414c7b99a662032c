"""Models that train and predict together."""

__all__: list[str] = []
