"""Jobs, rollouts and models in Redis. Each change of state is one script in `lua/`."""
