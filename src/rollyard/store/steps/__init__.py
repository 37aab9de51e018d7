"""What a live attempt records: model calls, other steps, artifacts and its result."""
