"""Benchmarks of fastnn beside its peers. `python -m bench` runs them and prints the tables."""
