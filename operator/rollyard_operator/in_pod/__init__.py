"""Programs that the platform's image runs inside a job's pods."""
