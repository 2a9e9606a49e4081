"""Reshaping collected batches."""

from rollick.data.trajectories import split_trajectories

__all__ = ["split_trajectories"]
