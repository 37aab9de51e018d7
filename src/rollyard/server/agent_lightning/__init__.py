"""Our rollouts and attempts, as Agent Lightning's trainer and agents expect to see them."""
