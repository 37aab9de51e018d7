"""What a job's rollouts add up to."""
