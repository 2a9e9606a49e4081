"""Recurrent layers whose state lives in the data."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from rollick._core.compat.torch import is_tracing, parameter_table
from rollick._core.keys import Key, join, key_list
from rollick.data.specs import Composite, Unbounded
from rollick.modules._plans.flat_module import FlatModule, Rows, planned
from rollick.modules.recurrence import recurrent_mode
from rollick.modules.recurrence import set_recurrent_mode as set_recurrent_mode

if TYPE_CHECKING:
    from rollick.envs import TensorDictPrimer, Transform

States = list[Tensor]
"""A GRU's ``[h]`` or an LSTM's ``[h, c]``, each of shape ``[..., layers, hidden]``."""


def get_primers_from_module(module: nn.Module, warn: bool = True, strict: bool = True) -> "Transform | None":
    """Return one env transform that carries the states of all the recurrent modules in a policy.

    Args:
        module: The policy. If it holds no recurrent module, the result is None.
        warn: Warn in that case.
        strict: Raise an error if a module cannot make its primer. With False, warn and leave that one out.
    """
    from rollick.envs import Compose

    primers = []
    for part in module.modules():
        if hasattr(part, "make_tensordict_primer"):
            try:
                primers.append(part.make_tensordict_primer())  # type: ignore[operator]
            except RuntimeError as error:
                if strict:
                    raise
                warnings.warn(f"A {type(part).__name__} has no primer. {error}", stacklevel=2)
    if not primers and warn:
        warnings.warn(f"This {type(module).__name__} holds no module that needs a primer.", stacklevel=2)
    return Compose(*primers) if len(primers) > 1 else next(iter(primers), None)


class _Recurrent(FlatModule):
    _NAME: str
    _CLASS: type[nn.RNNBase]
    _STATE_KEYS: list[Key]
    _cell: Any

    def __init__(
        self,
        given: nn.RNNBase | None,
        settings: dict[str, Any],
        in_keys: list[Key],
        out_keys: list[Key],
        default_recurrent_mode: bool | None,
    ) -> None:
        super().__init__()
        network = self._network_from(given, settings)
        setattr(self, self._NAME, network)
        self.in_keys = [*in_keys, "is_init"]
        self.out_keys = out_keys
        self.default_recurrent_mode = bool(default_recurrent_mode)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == self._NAME:
            self._adopt(value)
        super().__setattr__(name, value)

    def _adopt(self, network: nn.RNNBase) -> None:
        if not isinstance(network, self._CLASS):
            raise TypeError(
                f"{self._NAME}= takes an nn.{self._CLASS.__name__}, not {type(network).__name__}."
            )
        if not network.batch_first or network.bidirectional or network.proj_size:
            raise ValueError(
                f"{type(self).__name__} needs batch_first=True, bidirectional=False and no proj_size."
            )
        # torch.compile stops at any use of an nn.RNNBase, so what the cells need is kept apart from it.
        kinds = ["weight_ih", "weight_hh", *(["bias_ih", "bias_hh"] if network.bias else [])]
        self._weights = parameter_table(network)
        self._weight_names = [[f"{kind}_l{layer}" for kind in kinds] for layer in range(network.num_layers)]
        self._state_shape = (network.num_layers, network.hidden_size)
        self._dropout = network.dropout

    @property
    def recurrent_mode(self) -> bool:
        """Whether a call takes whole sequences, not single steps."""
        mode = recurrent_mode()
        return self.default_recurrent_mode if mode is None else mode

    def make_python_based(self) -> Self:
        """Return this module, for TorchRL's sake. It already runs cell by cell when it is traced or exported."""
        return self

    def make_cudnn_based(self) -> Self:
        """Return this module, for TorchRL's sake. It already uses torch's fused kernels wherever it can."""
        return self

    def make_tensordict_primer(self) -> "TensorDictPrimer":
        """Return the transform that adds the state to an env's specs, and zeroes it on each reset."""
        from rollick.envs import TensorDictPrimer

        keys = self.in_keys[1:-1]
        if self.out_keys[1:] != [join("next", key) for key in keys]:
            raise RuntimeError(
                f"An env carries the state only if {keys} are written under 'next'. Change out_keys."
            )
        weight = self._weights["weight_ih_l0"]
        specs = Composite({key: Unbounded(self._state_shape, dtype=weight.dtype) for key in keys})
        return TensorDictPrimer(specs, expand_specs=True)

    def compute(self, rows: Rows, inputs: Tensor, *states_and_flag: Tensor | None) -> tuple[Tensor, ...]:
        """Return the output and the next states."""
        *stored, flag = states_and_flag
        is_init = self.required(flag, "is_init", "Append InitTracker() to the env.")
        if is_init.shape == inputs.shape[:-1] and is_init.shape[-1:] != (1,):  # one flag a step, made by hand
            is_init = is_init.unsqueeze(-1)
        batch, time_dim = inputs.shape[:-1], is_init.ndim - 2
        shape = (*batch, *self._state_shape)
        states = [inputs.new_zeros(shape) if state is None else state for state in stored]
        if is_init.shape[-1:] != (1,) or any(state.shape != shape for state in states):
            raise RuntimeError(
                f"With an input of shape {tuple(inputs.shape)}, the state has shape {shape} and is_init ends in 1. "
                f"Got {[tuple(state.shape) for state in states]} and {tuple(is_init.shape)}."
            )
        # One flag may serve a group of agents.
        starts = is_init.reshape((*is_init.shape[:-1], *[1] * (len(batch) - time_dim - 1)))
        if self.recurrent_mode and time_dim >= 0:
            return self._sequences(inputs, states, starts.expand(batch), time_dim)
        fresh = starts[..., None, None]
        states = [state.masked_fill(fresh, 0) for state in states]
        if len(batch) == 1:
            return self._step(inputs, states)
        outputs = self._step(
            inputs.reshape(-1, inputs.shape[-1]), [s.reshape(-1, *shape[-2:]) for s in states]
        )
        return tuple([output.reshape(*batch, *output.shape[1:]) for output in outputs])

    def _step(self, features: Tensor, states: States) -> tuple[Tensor, ...]:
        by_layer = []
        for layer, names in enumerate(self._weight_names):
            if layer and self._dropout:
                features = nn.functional.dropout(features, self._dropout, self.training)
            weights = [self._weight(name) for name in names]
            by_layer.append(self._cell(features, [state[:, layer] for state in states], weights))
            features = by_layer[-1][0]
        return features, *[torch.stack(layers, 1) for layers in zip(*by_layer, strict=True)]

    def _weight(self, name: str) -> Tensor:
        weight = self._weights.get(name)
        return getattr(getattr(self, self._NAME), name) if weight is None else weight

    def _sequences(self, inputs: Tensor, states: States, starts: Tensor, time_dim: int) -> tuple[Tensor, ...]:
        last = starts.ndim - 1
        batch = starts.movedim(time_dim, last).shape
        starts = starts.movedim(time_dim, last).reshape(-1, batch[-1]).clone()
        starts[:, 0] = True
        # A recording cannot ask where sequences start, and must drop the same units as a plain call.
        drops_units = self.training and self._dropout > 0 and len(self._weight_names) > 1
        length, cuts = (batch[-1], None) if is_tracing() or starts.is_meta or drops_units else _cuts(starts)

        def as_rows(tensor: Tensor) -> Tensor:
            return tensor.movedim(time_dim, last).reshape(-1, length, *tensor.shape[last + 1 :])

        stored = [as_rows(state) for state in states]
        rows = as_rows(inputs), stored, starts.reshape(-1, length, 1, 1)
        outputs = self._step_by_step(*rows) if cuts is None else self._between_cuts(*rows, cuts)
        return tuple(
            [output.reshape(*batch, *output.shape[2:]).movedim(last, time_dim) for output in outputs]
        )

    def _step_by_step(self, features: Tensor, stored: States, starts: Tensor) -> list[Tensor]:
        """Run rows of ``[rows, time]`` one cell at a time, with the same operations wherever they start."""
        by_layer, fresh = [], starts.squeeze(-1).unbind(1)
        for layer, names in enumerate(self._weight_names):
            if layer and self._dropout:
                features = nn.functional.dropout(features, self._dropout, self.training)
            weights = [self._weight(name) for name in names]
            firsts = [state[:, :, layer].unbind(1) for state in stored]
            states, history = [first[0] for first in firsts], []
            for time, inputs in enumerate(features.unbind(1)):
                if time:
                    pairs = zip(firsts, states, strict=True)
                    states = [torch.where(fresh[time], first[time], state) for first, state in pairs]
                states = list(self._cell(inputs, states, weights))
                history.append(states)
            by_layer.append([torch.stack(steps, 1) for steps in zip(*history, strict=True)])
            features = by_layer[-1][0]
        is_last = starts.roll(-1, 1)
        return [
            features,
            *[torch.where(is_last, torch.stack(layers, 2), 0) for layers in zip(*by_layer, strict=True)],
        ]

    def _between_cuts(self, inputs: Tensor, stored: States, starts: Tensor, cuts: list[int]) -> list[Tensor]:
        """Run rows of ``[rows, time]`` from each time at which one of them may start afresh to the next."""
        ends = [*cuts[1:], inputs.shape[1]]
        stretches = inputs.split([end - cut for cut, end in zip(cuts, ends, strict=True)], 1)
        states = [state[:, 0] for state in stored]
        outputs, finals = [], []
        for cut, stretch in zip(cuts, stretches, strict=True):
            pairs = zip(stored, states, strict=True)
            states = [torch.where(starts[:, cut], first[:, cut], state) for first, state in pairs]
            output, *states = self._stretch(stretch, states)
            outputs.append(output)
            finals.append(states)
        last_steps = torch.tensor(ends, device=inputs.device) - 1
        is_last = starts.roll(-1, 1)[:, last_steps]
        results = [torch.cat(outputs, 1)]
        for column in zip(*finals, strict=True):
            final = torch.where(is_last, torch.stack(column, 1), 0)
            results.append(final.new_zeros(stored[0].shape).index_copy(1, last_steps, final))
        return results

    def _stretch(self, inputs: Tensor, states: States) -> list[Tensor]:
        if inputs.shape[1] == 1:
            output, *states = self._step(inputs.squeeze(1), states)
            return [output.unsqueeze(1), *states]
        hidden = tuple([state.transpose(0, 1).contiguous() for state in states])
        output, final = getattr(self, self._NAME)(inputs, hidden if len(hidden) > 1 else hidden[0])
        return [output, *[state.transpose(0, 1) for state in (final if len(hidden) > 1 else [final])]]

    def _network_from(self, given: nn.RNNBase | None, settings: dict[str, Any]) -> nn.RNNBase:
        sizes = settings["input_size"], settings["hidden_size"]
        if (given is None and None in sizes) or (given is not None and sizes != (None, None)):
            raise ValueError(f"Give either input_size and hidden_size, or a ready network as {self._NAME}=.")
        return self._CLASS(**settings) if given is None else given.to(settings["device"])

    def _keys(self, name: str, one: Key | None, every: Sequence[Key] | None, group: Key = ()) -> list[Key]:
        """Return the keys of the features and the states, given just the first or all of them."""
        if every is None and one is not None:
            return [join(one), *[join(group, key) for key in self._STATE_KEYS]]
        keys = [key for key in key_list(list(every or ())) if key != "is_init"]
        if one is not None or len(keys) != 1 + len(self._STATE_KEYS):
            raise ValueError(
                f"Give either {name}, or {name}s with the key of the features and "
                f"{len(self._STATE_KEYS)} for the state."
            )
        return keys


@planned
class LSTMModule(_Recurrent):
    """An LSTM that reads its state from the data, and writes the next state under ``"next"``.

    The env needs an `InitTracker`, for ``"is_init"``, and the transform from `make_tensordict_primer`, which
    carries the state from step to step. A state has the shape ``[*batch, num_layers, hidden_size]``.

    By default each row is a single step, whose state is zeroed where ``"is_init"`` is true. Under
    `set_recurrent_mode`, the last batch dimension is time instead. A sequence then starts from the stored
    state, at the first step and wherever ``"is_init"`` is true. The next state is written only at a
    sequence's last step, and is zero elsewhere.

    Args:
        input_size: The size of the input's last dimension.
        hidden_size: The size of the state, and of the output.
        num_layers: How many recurrent layers are stacked.
        bias: Whether the layers have biases.
        batch_first: Accepted for TorchRL's sake, and must be True.
        dropout: The probability of dropping a unit between two layers, in training mode.
        proj_size: Accepted for TorchRL's sake, and must be 0.
        bidirectional: Accepted for TorchRL's sake, and must be False.
        python_based: Accepted for TorchRL's sake, and changes nothing.
        in_key: The key of the input. The states are then ``"recurrent_state_h"`` and ``"recurrent_state_c"``.
        in_keys: In place of ``in_key``, the keys of the input and of the two states.
        out_key: The key of the output. The next states then have those two names under ``"next"``.
        out_keys: In place of ``out_key``, the keys of the output and of the two next states.
        device: Where the weights are made. By default, torch's default device.
        lstm: A ready ``nn.LSTM`` with ``batch_first=True``, in place of the sizes.
        default_recurrent_mode: Whether a call outside `set_recurrent_mode` takes whole sequences. By default
            it takes single steps.
    """

    _NAME, _CLASS, _STATE_KEYS = "lstm", nn.LSTM, ["recurrent_state_h", "recurrent_state_c"]

    def __init__(
        self,
        input_size: int | None = None,
        hidden_size: int | None = None,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = True,
        dropout: float = 0,
        proj_size: int = 0,
        bidirectional: bool = False,
        python_based: bool = False,
        *,
        in_key: Key | None = None,
        in_keys: Sequence[Key] | None = None,
        out_key: Key | None = None,
        out_keys: Sequence[Key] | None = None,
        device: Any = None,
        lstm: nn.LSTM | None = None,
        default_recurrent_mode: bool | None = None,
    ) -> None:
        settings = _settings(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, device
        )
        keys = self._keys("in_key", in_key, in_keys), self._keys("out_key", out_key, out_keys, "next")
        super().__init__(lstm, {**settings, "proj_size": proj_size}, *keys, default_recurrent_mode)

    @staticmethod
    def _cell(features: Tensor, states: States, weights: list[Tensor]) -> Sequence[Tensor]:
        return torch.lstm_cell(features, states, *weights)


@planned
class GRUModule(_Recurrent):
    """A GRU that reads its state from the data, and writes the next state under ``"next"``.

    It works as `LSTMModule` describes, with one state in place of two.

    Args:
        input_size: The size of the input's last dimension.
        hidden_size: The size of the state, and of the output.
        num_layers: How many recurrent layers are stacked.
        bias: Whether the layers have biases.
        batch_first: Accepted for TorchRL's sake, and must be True.
        dropout: The probability of dropping a unit between two layers, in training mode.
        bidirectional: Accepted for TorchRL's sake, and must be False.
        python_based: Accepted for TorchRL's sake, and changes nothing.
        in_key: The key of the input. The state is then ``"recurrent_state"``.
        in_keys: In place of ``in_key``, the keys of the input and of the state.
        out_key: The key of the output. The next state is then ``("next", "recurrent_state")``.
        out_keys: In place of ``out_key``, the keys of the output and of the next state.
        device: Where the weights are made. By default, torch's default device.
        gru: A ready ``nn.GRU`` with ``batch_first=True``, in place of the sizes.
        default_recurrent_mode: Whether a call outside `set_recurrent_mode` takes whole sequences. By default
            it takes single steps.
    """

    _NAME, _CLASS, _STATE_KEYS = "gru", nn.GRU, ["recurrent_state"]

    def __init__(
        self,
        input_size: int | None = None,
        hidden_size: int | None = None,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = True,
        dropout: float = 0,
        bidirectional: bool = False,
        python_based: bool = False,
        *,
        in_key: Key | None = None,
        in_keys: Sequence[Key] | None = None,
        out_key: Key | None = None,
        out_keys: Sequence[Key] | None = None,
        device: Any = None,
        gru: nn.GRU | None = None,
        default_recurrent_mode: bool | None = None,
    ) -> None:
        settings = _settings(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, device
        )
        keys = self._keys("in_key", in_key, in_keys), self._keys("out_key", out_key, out_keys, "next")
        super().__init__(gru, settings, *keys, default_recurrent_mode)

    @staticmethod
    def _cell(features: Tensor, states: States, weights: list[Tensor]) -> Sequence[Tensor]:
        return (torch.gru_cell(features, states[0], *weights),)


def state_keys_of(module: nn.Module) -> list[Key]:
    """Return the keys from which the recurrent modules within ``module`` read their states."""
    return [key for part in module.modules() if isinstance(part, _Recurrent) for key in part.in_keys[1:-1]]


def _settings(*values: Any) -> dict[str, Any]:
    names = (
        "input_size",
        "hidden_size",
        "num_layers",
        "bias",
        "batch_first",
        "dropout",
        "bidirectional",
        "device",
    )
    return dict(zip(names, values, strict=True))


def _cuts(starts: Tensor) -> tuple[int, list[int]]:
    """Return the length at which to fold the rows of ``starts``, and the times at which any row then starts."""
    length = starts.shape[1]
    cuts = starts.any(0).nonzero().flatten().tolist()
    period = length // len(cuts)
    # Slices of one length, laid end to end, can run side by side.
    if cuts == list(range(0, length, period)) and length % period == 0 and starts[:, ::period].all():
        return period, [0]
    return length, cuts
