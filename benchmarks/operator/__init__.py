"""What the operator costs with thousands of pods."""
