"""Steps as whole trajectories."""

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from rollick._core.compat.tensordict import assemble, flatten, group_shapes
from rollick._core.keys import Key, join


def split_trajectories(
    rollout_tensordict: TensorDictBase,
    *,
    prefix: Key | None = None,
    trajectory_key: Key | None = None,
    done_key: Key | None = None,
    as_nested: bool | torch.layout = False,
) -> TensorDictBase:
    """Return the steps with one trajectory in each row, ``[trajectories, longest]``, padded with zeros.

    A new ``"mask"`` entry is true on the real steps. A trajectory ends where its id changes, where ``done``
    is true, and at the end of a row of the input.

    Args:
        rollout_tensordict: Consecutive steps, with time as the last dimension.
        prefix: The group that holds ``"traj_ids"`` and gets the ``"mask"``. The default is ``"collector"`` if
            the steps have that group, and else the root.
        trajectory_key: The key of the ids, if it is not ``"traj_ids"`` in that group.
        done_key: The key of the flag under ``"next"``, if it is not ``"done"``.
        as_nested: True, or a ``torch.layout``, gives nested tensors with no padding or mask. The batch size
            is then ``[trajectories]``.
    """
    values, size = flatten(rollout_tensordict), rollout_tensordict.batch_size
    if not size or not size.numel():
        raise ValueError(
            f"split_trajectories needs steps along a time dimension, and got the shape {tuple(size)}."
        )
    group = prefix or ("collector" if "collector" in rollout_tensordict else ())
    ids_key, flag_key = join(trajectory_key or (group, "traj_ids")), join(done_key or "done")
    ids, done = (
        values.get(ids_key),
        values.get(join("next", flag_key), values.get(flag_key) if done_key else None),
    )
    if (ids is None and (trajectory_key or done is None)) or (done is None and done_key):
        raise KeyError(
            f"split_trajectories needs {ids_key!r} or {join('next', flag_key)!r}, and got {list(values)}."
        )

    starts = np.zeros((size.numel() // size[-1], size[-1]), bool)
    starts[:, 0] = True
    if ids is not None:
        starts[:, 1:] |= np.diff(ids.numpy(force=True).reshape(starts.shape)) != 0
    if done is not None:
        starts[:, 1:] |= done.numpy(force=True).reshape(*starts.shape, -1).any(-1)[:, :-1]
    trajectory = starts.ravel().cumsum() - 1
    step = np.arange(starts.size) - np.flatnonzero(starts)[trajectory]
    shape = (int(trajectory[-1]) + 1, int(step.max()) + 1)

    device = rollout_tensordict.device
    values.setdefault(ids_key, torch.as_tensor(trajectory, device=device).reshape(size))
    if as_nested:
        lengths, layout = np.bincount(trajectory).tolist(), torch.strided if as_nested is True else as_nested
        nested = {
            key: torch.nested.as_nested_tensor(
                list(value.flatten(0, len(size) - 1).split(lengths)), layout=layout
            )
            for key, value in values.items()
        }
        return TensorDict(nested, shape[:1], device)
    values[join(group, "mask")] = torch.ones(size, dtype=torch.bool, device=device)
    padded = {}
    for key, value in values.items():
        rest = value.shape[len(size) :]
        padded[key] = (
            value.new_zeros(shape + rest) if torch.is_tensor(value) else np.empty(shape + rest, object)
        )
        padded[key][trajectory, step] = value.reshape(starts.size, *rest)
    return assemble(padded, shape, device, group_shapes(rollout_tensordict), [None, "time"])
