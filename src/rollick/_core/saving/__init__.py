"""Saving without pickle, whole or not at all."""
