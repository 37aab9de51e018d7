"""Reading rollouts, from Redis and the archive alike."""
