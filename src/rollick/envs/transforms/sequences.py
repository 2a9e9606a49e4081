"""Transforms of stored sequences, for replay buffers. They need many steps at once, so no env takes them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rollick._core.batch import Batch, any_in_row, sequence_ends, time_dim_of, trailing, where_rows
from rollick._core.checks import whole_number
from rollick._core.keys import Key, join, key_list, path_of
from rollick._core.seeds import fresh_seed
from rollick.envs._engine.spec_set import SpecSet
from rollick.envs.transforms.base import Keys, Transform
from rollick.modules.recurrence import set_recurrent_mode


class _OnSequences(Transform):
    def _transform_specs(self, specs: SpecSet) -> None:
        raise ValueError(
            f"{type(self).__name__} needs many steps at once. Give it to a replay buffer, not to an env."
        )

    def _require_time(self, steps: TensorDictBase) -> None:
        if not steps.batch_dims:
            raise ValueError(
                f"{type(self).__name__} needs steps along a time dimension, and got a single one."
            )


class Reward2GoTransform(_OnSequences):
    """Gives each step the discounted sum of its episode's rewards from there on, as it is written to a replay buffer.

    A buffer applies a transform's inverse to what is written, so call `inv` to use this elsewhere. Write whole
    episodes: one that is cut off, by a truncation or by the end of the batch, sums only the rewards that are there.
    Time is the dimension named ``"time"``, or else the last.

    Args:
        gamma: The discount factor.
        in_keys: The rewards. The default is ``("next", "reward")``.
        out_keys: Where each sum goes. By default it replaces the reward.
        done_key: The flag under ``"next"`` that ends an episode.
    """

    def __init__(
        self, gamma: float | Tensor = 1.0, in_keys: Keys = None, out_keys: Keys = None, done_key: Key = "done"
    ) -> None:
        if not 0 <= gamma <= 1:
            raise ValueError(f"gamma must lie between 0 and 1, and {gamma} does not.")
        super().__init__(in_keys or [("next", "reward")], out_keys)
        self.gamma, self.done_key = float(gamma), join(done_key)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Return ``tensordict`` as it is, since the sums were computed when the steps were written."""
        return tensordict

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        self._require_time(tensordict)
        batch = Batch.of(tensordict)
        ends = sequence_ends(batch, self.done_key)
        if not batch[join("next", self.done_key)].any():
            raise RuntimeError(
                "No episode ends in these steps, so every sum would be cut short. Write whole episodes."
            )
        for in_key, out_key in zip(self.in_keys, self.out_keys, strict=True):
            tensordict.set(out_key, _discounted_sums(batch[in_key], ends, self.gamma, batch.time_dim))
        return tensordict


def _discounted_sums(rewards: Tensor, ends: Tensor, gamma: float, time: int) -> Tensor:
    from rollick._kernels.returns import scan_returns  # here, so that numba is loaded only if it is needed

    flat = rewards.detach().cpu().double().reshape(-1).numpy()
    cuts = trailing(ends, rewards.ndim).expand(rewards.shape).cpu().contiguous().view(-1).numpy()
    sums, no_values, stride = np.empty_like(flat), np.zeros_like(flat), rewards.shape[time + 1 :].numel()
    # These are λ-returns, with λ = 1 and nothing to bootstrap from.
    scan_returns(
        np.array([gamma]),
        np.ones(1),
        no_values,
        no_values,
        flat,
        cuts,
        cuts,
        rewards.shape[time],
        stride,
        False,
        sums,
    )
    dtype = rewards.dtype if rewards.is_floating_point() else torch.float32
    return torch.from_numpy(sums).reshape(rewards.shape).to(dtype).to(rewards.device)


class BurnInTransform(_OnSequences):
    """Runs recurrent modules over the first steps of each sampled sequence, to give the rest an up-to-date state.

    A stored recurrent state was made by older weights. This computes a new one, and returns the remaining steps,
    which start from it. Sequences must have the shape ``[batch, time]``, so reshape a `SliceSampler`'s batch first.

    Kapturowski et al. (2019), "Recurrent Experience Replay in Distributed Reinforcement Learning".

    Args:
        modules: The TensorDict modules to run, in order and without gradients.
        burn_in: How many steps they run over. These steps are dropped from the result.
        out_keys: The states to renew. The default is all that the modules write under ``"next"``.
    """

    def __init__(self, modules: Sequence[nn.Module], burn_in: int, out_keys: Keys = None) -> None:
        listed: list[Any] = [modules] if hasattr(modules, "in_keys") else list(modules)
        if not all(hasattr(module, "in_keys") and hasattr(module, "out_keys") for module in listed):
            raise ValueError(f"BurnInTransform takes a list of TensorDict modules, not {modules!r}.")
        super().__init__()
        # A plain list: they stay the policy's, so no buffer saves their weights or puts them in eval mode.
        self._networks = listed
        self.burn_in = whole_number("burn_in", burn_in, least=0)
        written = [path_of(key) for module in self._networks for key in module.out_keys]
        states = [join(path[1:]) for path in written if path[0] == "next"]
        self.out_keys = states if out_keys is None else key_list(out_keys)
        if not set(self.out_keys) <= set(states):
            raise ValueError(
                f"The modules write the states {states} under 'next'. Choose out_keys among those."
            )

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not self.burn_in:
            return tensordict
        if tensordict.batch_dims != 2 or time_dim_of(tensordict) != 1 or tensordict.shape[1] <= self.burn_in:
            raise ValueError(
                f"BurnInTransform needs the shape [batch, time], with over {self.burn_in} steps, and got "
                f"{list(tensordict.shape)}. Store longer sequences, or reshape a batch of slices first."
            )
        warm_up, rest = tensordict[:, : self.burn_in], tensordict[:, self.burn_in :]
        with torch.no_grad(), set_recurrent_mode(True):
            for module in self._networks:
                warm_up = module(warm_up)
        begins = (
            any_in_row(rest["is_init"], Batch({}, tuple(rest.shape)))[:, 0] if "is_init" in rest else None
        )
        for key in self.out_keys:
            state = warm_up[join("next", key)][:, -1]
            stored = rest.get(key, None)
            states = state.new_zeros(*rest.shape, *state.shape[1:]) if stored is None else stored.clone()
            # A new episode owes nothing to the steps before it.
            states[:, 0] = state if begins is None else where_rows(begins, states[:, 0], state)
            rest.set(key, states)
        return rest


class RandomCropTensorDict(_OnSequences):
    """Keeps a random window of each sampled sequence. Every window is as likely as any other.

    It draws from a generator of its own, which is saved with the replay buffer.

    Args:
        sub_seq_len: How many steps a window has.
        sample_dim: The batch dimension that is time.
        mask_key: A flag that is false on the padding at a sequence's end, which no window then includes.
    """

    def __init__(self, sub_seq_len: int, sample_dim: int = -1, mask_key: Key | None = None) -> None:
        super().__init__()
        self.sub_seq_len, self.sample_dim = whole_number("sub_seq_len", sub_seq_len), sample_dim
        self.mask_key = None if mask_key is None else join(mask_key)
        # Its own, since a buffer may call it from the prefetch thread.
        self._generator = torch.Generator().manual_seed(fresh_seed())

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        self._require_time(tensordict)
        size = list(tensordict.batch_size)
        if not -len(size) <= self.sample_dim < len(size):
            raise ValueError(f"sample_dim={self.sample_dim} is none of the batch dimensions {size}.")
        time = self.sample_dim % len(size)
        is_real = torch.ones(size, dtype=torch.bool) if self.mask_key is None else tensordict[self.mask_key]
        lengths = any_in_row(is_real, Batch({}, tuple(size))).sum(time, keepdim=True).cpu()
        if (lengths < self.sub_seq_len).any():
            raise RuntimeError(
                f"A sequence has {int(lengths.min())} steps, too few for sub_seq_len={self.sub_seq_len}. Lower it."
            )
        shares = torch.rand(lengths.shape, generator=self._generator, dtype=torch.float64)
        starts = (shares * (lengths - self.sub_seq_len + 1)).long()
        steps = starts + trailing(torch.arange(self.sub_seq_len), len(size) - time)
        places = torch.arange(tensordict.batch_size.numel()).reshape(size).gather(time, steps)
        cropped = tensordict.reshape(-1)[places]
        if any(tensordict.names):
            cropped.names = tensordict.names
        return cropped

    def get_extra_state(self) -> Tensor:
        """Return the state of the transform's generator, which torch puts in the ``state_dict``."""
        return self._generator.get_state()

    def set_extra_state(self, state: Tensor) -> None:
        """Restore the generator from ``state``, which is what `get_extra_state` returned."""
        self._generator.set_state(state)
