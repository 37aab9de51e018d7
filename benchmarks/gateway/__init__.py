"""What a recorded model call costs, beside Agent Lightning."""
