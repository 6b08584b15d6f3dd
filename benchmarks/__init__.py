"""Benchmarks. Run `python -m benchmarks --help` for the list."""
