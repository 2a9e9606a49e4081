"""A critic's values for each step of a batch, and for what follows each step."""

from contextlib import nullcontext

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rollick._core.batch import Batch, next_entries
from rollick._core.compat.tensordict import Values
from rollick._core.keys import Key, join, key_list
from rollick.modules._plans.plan import plan_of
from rollick.modules.recurrence import recurrent_mode, set_recurrent_mode
from rollick.modules.recurrent import state_keys_of


class StateCritic:
    """An estimator's view of its value network, whose own weights never get a gradient from it."""

    def __init__(self, network: nn.Module, value_key: Key, batch: Batch, is_consecutive: bool) -> None:
        self.network, self.value_key = network, value_key
        self.plan = plan_of(network)
        self.in_keys = key_list(getattr(network, "in_keys", None))
        self.state_keys, self.reads_sequences = [], False
        """Whether it reads whole sequences, rather than single steps with their stored state."""
        if "is_init" in self.in_keys and batch.size:
            self.state_keys = state_keys_of(network)
            # A stored state may be no more than a primer's zeros, if the policy never ran this network.
            is_needed = is_consecutive or not all(key in batch for key in self.state_keys)
            self.reads_sequences = any(
                getattr(module, "recurrent_mode", False) for module in network.modules()
            ) or (bool(self.state_keys) and is_needed and recurrent_mode() is None)

    def __call__(self, batch: Batch, weights: TensorDictBase | None) -> Tensor:
        if weights is None and torch.is_grad_enabled():
            weights = TensorDict.from_module(self.network).detach()
        with (
            nullcontext() if weights is None else weights.to_module(self.network),
            set_recurrent_mode(True) if self.reads_sequences else nullcontext(),
        ):
            written = self.plan(batch.values, batch.size, batch.groups)
        if self.value_key not in written:
            raise KeyError(
                f"The value network wrote {list(written)}, not {self.value_key!r}. Use set_keys(value=...)."
            )
        return written[self.value_key]

    def next_inputs(self, values: Values) -> Values:
        """Return what the network reads after each step."""
        reads_leaves = self.plan.in_keys is not None and all(key in values for key in self.in_keys)
        after = next_entries(values, self.in_keys if reads_leaves else None)
        remembered = ["is_init", *self.state_keys] if self.reads_sequences else []
        for key in self.in_keys:
            if key in values and key not in after and key not in remembered:
                raise KeyError(f"The value network reads {key!r}, so the batch needs {join('next', key)!r}.")
        return after
