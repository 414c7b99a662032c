"""The ops of `fastnn.ops`, which run at once and with no plan."""
