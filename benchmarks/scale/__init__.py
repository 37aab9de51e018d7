"""What a million rollouts and thousands of pods cost. See docs/benchmarks.md."""
