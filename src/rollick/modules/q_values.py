"""Greedy choice from action values."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict.nn import TensorDictModule
from torch import Tensor

from rollick._core.compat.torch import require
from rollick._core.exploration import ExplorationType, exploration_type
from rollick._core.keys import Key, join, key_list
from rollick.data.specs import Categorical, OneHot, TensorSpec
from rollick.modules._plans.flat_module import FlatModule, Rows, planned, spec_by_key
from rollick.modules._plans.planners import sequence_steps
from rollick.modules.distributions.discrete import one_hot
from rollick.modules.sequences import SafeSequential

ACTION_SPACES = ("categorical", "one_hot", "mult_one_hot")


@planned
class QValueModule(FlatModule):
    """Chooses the action of highest value, given a value for each action: the last part of a `QValueActor`.

    It writes the action, the values and the chosen action's value. Among equal values it takes the first.

    Args:
        action_space: How the action is encoded: ``"categorical"`` for an index, ``"one_hot"``, or
            ``"mult_one_hot"`` for several one-hot choices laid end to end. Give this or ``spec``.
        action_value_key: The key of the values, ``[*batch, actions]``. The default is ``"action_value"``.
        action_mask_key: The key of a boolean mask of the allowed actions. The others get the lowest value of
            the dtype. A row that allows nothing, as after an episode's last step, keeps its values.
        out_keys: The keys of the three outputs. The default is ``"action"``, ``action_value_key`` and
            ``"chosen_action_value"``, and the second cannot be anything else.
        var_nums: For ``"mult_one_hot"``, how many options each choice has.
        spec: The action's `Categorical` or `OneHot` spec, or a `Composite` that holds it.
        safe: Project the action into ``spec``.
        strict_shape: What to do if a categorical spec ends in a dimension of size 1, which the index of the
            best action lacks: raise an error (True), add the dimension (``"auto"``), or leave the index as it
            is (False).
    """

    _LATER_OUT_KEYS: tuple[str, ...] = ("chosen_action_value",)

    def __init__(
        self,
        action_space: str | None = None,
        action_value_key: Key | None = None,
        action_mask_key: Key | None = None,
        out_keys: Sequence[Key] | None = None,
        var_nums: Sequence[int] | None = None,
        spec: TensorSpec | None = None,
        safe: bool = False,
        strict_shape: bool | str = True,
    ) -> None:
        super().__init__()
        self.action_value_key = join(action_value_key or "action_value")
        self.action_mask_key = action_mask_key
        self.in_keys = [self.action_value_key, *key_list(action_mask_key)]
        usual = ["action", self.action_value_key, *self._LATER_OUT_KEYS]
        self.out_keys = key_list(out_keys) or usual
        if len(self.out_keys) != len(usual) or self.out_keys[1] != self.action_value_key:
            raise ValueError(
                f"out_keys name {usual}, in that order, and the second is action_value_key. Got {out_keys}."
            )
        self.spec = spec_by_key(spec, self.out_keys[:1], self.out_keys)
        self.action_spec = self.spec[self.out_keys[0]]
        self.action_space = _action_space(action_space, self.action_spec)
        if (self.action_space == "mult_one_hot") != (var_nums is not None):
            raise ValueError("action_space='mult_one_hot' and var_nums go together. Give both or neither.")
        if safe and self.action_spec is None:
            raise RuntimeError("safe=True projects the action into its spec, so give spec= as well.")
        if strict_shape not in (True, False, "auto"):
            raise ValueError(f"strict_shape is True, False or 'auto', not {strict_shape!r}.")
        self.var_nums, self.safe, self.strict_shape = var_nums, safe, strict_shape
        self._options = None if self.action_spec is None else self.action_spec.n
        self._ends_in_one = self.action_space == "categorical" and getattr(self.action_spec, "shape", ())[
            -1:
        ] == (1,)

    def compute(self, rows: Rows, values: Tensor, mask: Tensor | None = None) -> tuple[Tensor, ...]:
        """Return the greedy action, the values after masking, and the action's value."""
        options = values.shape[-1]
        if self._options is not None and options != self._options:
            raise RuntimeError(
                f"The network gives {options} action values, but the spec has {self._options} actions."
            )
        if self.action_mask_key is not None:
            mask = self.required(mask, self.action_mask_key)
            values = torch.where(mask.any(-1, keepdim=True) & ~mask, torch.finfo(values.dtype).min, values)
        # Only while collecting, since a loss may ask about what follows a termination, which may be NaN.
        if exploration_type() is ExplorationType.RANDOM:
            require((values == values).all(), "An action value is NaN. Check the weights and observations.")
        if self.var_nums is not None:
            parts = values.split(list(self.var_nums), -1)
            action = torch.cat([one_hot(part.argmax(-1), part.shape[-1]) for part in parts], -1)
            return action, values, (values * action).sum(-1, keepdim=True)
        chosen, index = values.max(-1, keepdim=True)
        action = index.squeeze(-1)
        if self.action_space == "one_hot":
            action = one_hot(action, options)
        elif self._ends_in_one and self.strict_shape == "auto":
            action = index if action.ndim == len(rows) else action
        elif self._ends_in_one and self.strict_shape and action.shape[-1:] != (1,):
            raise RuntimeError(
                f"The greedy action has shape {tuple(action.shape)}, and its spec is {self.action_spec!r}. "
                "Give the spec of one env (env.action_spec_unbatched), or strict_shape='auto' to add the dimension."
            )
        return self.action_spec.project(action) if self.safe else action, values, chosen


class QValueActor(SafeSequential):
    """A greedy policy, as in DQN: a network gives a value for each action, and the best action is chosen.

    It does not explore by itself, so follow it with an `EGreedyModule` while collecting.

    Args:
        module: A network that gives values of the shape ``[*batch, actions]``, or a TensorDict module that
            writes them under ``action_value_key``.
        in_keys: What a plain ``module`` reads, by default ``"observation"``. A TensorDict module keeps its
            own keys.
        spec: The action's `Categorical` or `OneHot` spec, or a `Composite` that holds it.
        safe: Project the action into ``spec``.
        action_space: How the action is encoded: ``"categorical"`` for an index, or ``"one_hot"``. Give this
            or ``spec``.
        action_value_key: The key of the values. The default is ``"action_value"``.
        action_key: The key of the action. The default is ``"action"``.
        chosen_action_value_key: The key of that action's value. The default is ``"chosen_action_value"``.
        action_mask_key: The key of a boolean mask of the allowed actions. By default all are allowed.
        strict_shape: What to do if a categorical spec ends in a dimension of size 1, which the index of the
            best action lacks: raise an error (True), add the dimension (``"auto"``), or leave the index as it
            is (False).

    Example:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from rollick.data import Categorical
        >>> from rollick.modules import MLP, QValueActor
        >>> actor = QValueActor(MLP(4, 3, num_cells=[32]), spec=Categorical(3))
        >>> steps = actor(TensorDict(observation=torch.randn(8, 4), batch_size=8))
        >>> steps["action_value"].shape, steps["action"].shape
        (torch.Size([8, 3]), torch.Size([8]))
    """

    _plan_steps = sequence_steps

    def __init__(
        self,
        module: Any,
        *,
        in_keys: Sequence[Key] | None = None,
        spec: TensorSpec | None = None,
        safe: bool = False,
        action_space: str | None = None,
        action_value_key: Key | None = None,
        action_key: Key | None = None,
        chosen_action_value_key: Key | None = None,
        action_mask_key: Key | None = None,
        strict_shape: bool | str = True,
    ) -> None:
        values_key = join(action_value_key or "action_value")
        module = writing_values(module, in_keys, values_key)
        out_keys = [action_key or "action", values_key, chosen_action_value_key or "chosen_action_value"]
        greedy = QValueModule(
            action_space, values_key, action_mask_key, out_keys, None, spec, safe, strict_shape
        )
        super().__init__(module, greedy)
        self.action_space, self.action_value_key = greedy.action_space, values_key


def writing_values(module: Any, in_keys: Sequence[Key] | None, values_key: Key) -> Any:
    """Return ``module`` as a TensorDict module that writes ``values_key``."""
    if not hasattr(module, "out_keys"):
        return TensorDictModule(module, in_keys or ["observation"], [values_key])
    if values_key not in module.out_keys:
        raise KeyError(
            f"The module writes {module.out_keys}, not {values_key!r}. Set action_value_key to one."
        )
    return module


def _action_space(name: str | None, spec: TensorSpec | None) -> str:
    named = name.replace("-", "_") if isinstance(name, str) else name
    if name is not None and named not in ACTION_SPACES:
        raise ValueError(f"action_space is one of {ACTION_SPACES}, not {name!r}.")
    if spec is None:
        if named is None:
            raise ValueError("Say how actions are encoded: give spec=env.action_spec, or action_space.")
        return named
    implied = {Categorical: "categorical", OneHot: "one_hot"}.get(type(spec))
    if implied is None:
        raise ValueError(f"Action values need a Categorical or OneHot spec, not {spec!r}.")
    if named not in (None, implied):
        raise ValueError(f"action_space={name!r} contradicts the spec, {spec!r}. Give only one of them.")
    return implied
