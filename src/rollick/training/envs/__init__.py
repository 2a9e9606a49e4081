"""The envs that a run names."""
