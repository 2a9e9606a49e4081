"""Modules as plain functions over flat values, which skip the cost of calling TensorDict modules."""
