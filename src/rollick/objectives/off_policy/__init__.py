"""Losses that bootstrap an action value from stored steps."""
