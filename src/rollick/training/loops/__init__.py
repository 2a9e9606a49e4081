"""The three ways to train: on fresh batches, from a replay buffer, and from a dataset."""
