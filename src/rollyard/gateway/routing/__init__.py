"""Which of a model's endpoints a call goes to."""
