"""The tests. As a regular package, this one is found before any installed one named `tests`."""
