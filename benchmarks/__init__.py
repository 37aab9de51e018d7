"""Benchmarks, run from the repository's root. docs/benchmarks.md has their methods."""
