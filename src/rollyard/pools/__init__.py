"""What holds for a stage's warm workers, whether they are pods on a cluster or processes on one machine."""
