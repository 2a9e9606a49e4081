"""Adapters for simulators."""
