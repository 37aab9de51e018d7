"""What we keep for Agent Lightning's trainer, beside the jobs and models that it drives."""
