"""`rollyard doctor`: whether one rollout of a job is fit to train on."""
