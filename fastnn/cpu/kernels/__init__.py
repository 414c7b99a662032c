"""The loops over values. Each takes a record of its arguments, and its part of the items."""
