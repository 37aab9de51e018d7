"""A rollout as it is stored, and the changes of state that scripts share."""
