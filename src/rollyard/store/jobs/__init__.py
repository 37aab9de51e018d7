"""Creating, finding, filling and ending jobs."""
