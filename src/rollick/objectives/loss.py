"""What every loss has: keys, networks and their targets, a value estimator and a reduction."""

import dataclasses
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rollick._core.batch import Batch, BatchLike, trailing
from rollick._core.compat.tensordict import assemble, flatten
from rollick._core.compat.torch import child_table
from rollick._core.keys import Key, key_list
from rollick.modules._plans.snapshot import ModuleSnapshot
from rollick.modules.coefficients import WithCoefficients
from rollick.objectives._networks.distribution import actor_plan_of
from rollick.objectives._networks.network import Network
from rollick.objectives._networks.sequences import with_restarts
from rollick.objectives._networks.weights import EnsembleWeights, TargetWeights, Weights
from rollick.objectives.keys import refuse_observations, renamed
from rollick.objectives.value.estimators import ValueEstimator, ValueEstimators, make_estimator

Reduction = Literal["mean", "sum", "none"]
ScalarOutputMode = Literal["exclude", "non_tensor"]
Terms = dict[Key, Tensor]
"""A loss's terms, whose names start with ``"loss"``, and its diagnostics."""


class LossModule(WithCoefficients):
    """The base of all losses: a module that turns a batch of steps into loss terms and diagnostics.

    In the result, the terms to minimise are the entries whose names start with ``"loss"``. Give the optimiser
    ``loss.parameters()``. A subclass adopts its networks with `convert_to_functional`, and defines either
    `forward` or `terms`.

    Args:
        reduction: How the rows' losses are combined: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        use_prioritized_weights: Weight each row by the batch's ``"priority_weight"``. ``"auto"`` does so if
            it is there, and True requires it.
        scalar_output_mode: With ``reduction="none"``, ``"non_tensor"`` keeps diagnostics of the whole batch,
            such as SAC's ``alpha``, as non-tensor entries. By default, or with ``"exclude"``, they are left
            out.
    """

    @dataclasses.dataclass
    class _AcceptedKeys:
        reward: Key = "reward"
        done: Key = "done"
        terminated: Key = "terminated"
        steps_to_next_obs: Key = "steps_to_next_obs"
        priority_weight: Key = "priority_weight"

    default_value_estimator = ValueEstimators.TD0
    SUPPORTED_VALUE_ESTIMATORS: tuple[ValueEstimators, ...] = (
        ValueEstimators.TD0,
        ValueEstimators.TD1,
        ValueEstimators.TDLambda,
    )
    value_estimator: ValueEstimator
    loss_mask_key: Key | None = "auto"
    """The key of a flag that is false on padding, or None. ``"auto"`` is any ``("collector", "mask")``."""
    _RESERVED: tuple[str, ...] = ()
    """The fields of ``tensor_keys`` that no observation may be called by."""
    _SUMMARIES: tuple[str, ...] = ()
    """The outputs that ``scalar_output_mode`` applies to."""
    _HAS_ONE_TERM_PER_ROW = False
    """Whether an unreduced result has the batch's shape."""

    def __init__(
        self,
        *,
        reduction: Reduction | None = None,
        use_prioritized_weights: bool | Literal["auto"] = "auto",
        scalar_output_mode: ScalarOutputMode | None = None,
    ) -> None:
        super().__init__()
        self.reduction = one_of("reduction", reduction, (None, "mean", "sum", "none")) or "mean"
        self.use_prioritized_weights = one_of(
            "use_prioritized_weights", use_prioritized_weights, ("auto", True, False)
        )
        self.scalar_output_mode = one_of(
            "scalar_output_mode", scalar_output_mode, (None, "exclude", "non_tensor")
        )
        self.tensor_keys: Any = self._AcceptedKeys()
        self._networks: dict[str, Network] = {}
        self._snapshots: dict[str, ModuleSnapshot] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        # Whichever of the two a subclass defines, `forward` and `terms` must agree.
        super().__init_subclass__(**options)
        if "terms" in vars(cls):
            cls._terms_for_forward = cls.terms
        elif "forward" in vars(cls):
            cls.terms = cls._terms_from_forward  # type: ignore[method-assign]

    def terms(self, batch: Batch) -> Terms:
        """Return what `forward` does as a plain dict, given the flat ``batch`` that the trainer uses.

        What `forward` writes into its input, such as ``"td_error"``, is written into ``batch``.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward(tensordict) or terms(batch).")

    _terms_for_forward = terms

    def _terms_from_forward(self, batch: Batch) -> Terms:
        tensordict = batch.to_tensordict()
        terms = flatten(self(tensordict))
        batch.values.update(flatten(tensordict))
        return terms

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Return a TensorDict of the terms and diagnostics for the steps in ``tensordict``.

        An off-policy loss also writes ``"td_error"`` into ``tensordict``.
        """
        batch = Batch.of(tensordict)
        given = dict(batch.values)
        terms = self._terms_for_forward(batch)
        for key, value in batch.values.items():
            if key not in given or value is not given[key]:
                tensordict[key] = value
        if self.reduction != "none":
            return assemble(terms, ())
        summaries = {name: terms.pop(name) for name in self._SUMMARIES if name in terms}
        result = assemble(terms, batch.size if self._HAS_ONE_TERM_PER_ROW else ())
        for name, value in summaries.items():
            result.set_non_tensor(name, value)
        return result

    def set_keys(self, **keys: Key | list[Key] | None) -> None:
        """Rename entries that the loss reads and writes, as in ``set_keys(reward=("agents", "reward"))``.

        Args:
            **keys: The new key for any field of ``loss.tensor_keys``, or None for its default. The reward and
                the done flags are looked up under ``"next"``, so leave that out of their keys.
        """
        self.tensor_keys = renamed(self.tensor_keys, keys, self, ValueError)
        if "value_estimator" in child_table(self):
            self._share_keys({name: getattr(self.tensor_keys, name) for name in keys})

    def make_value_estimator(
        self,
        value_type: ValueEstimators | type[ValueEstimator] | ValueEstimator | None = None,
        **hyperparams: Any,
    ) -> Self:
        """Choose how the loss estimates returns, and with what discount. Return the loss.

        Args:
            value_type: One of `ValueEstimators`, an estimator's class, or a ready estimator. The default is
                `GAE` for an on-policy loss, and the one-step return for any other.
            **hyperparams: Arguments for the estimator. ``gamma`` is 0.99 and ``lmbda`` is 0.95 unless they
                are given here, whatever they were before.
        """
        value_type = self.default_value_estimator if value_type is None else value_type
        if isinstance(value_type, ValueEstimators) and value_type not in self.SUPPORTED_VALUE_ESTIMATORS:
            names = ", ".join(kind.name for kind in self.SUPPORTED_VALUE_ESTIMATORS)
            raise NotImplementedError(
                f"{type(self).__name__} cannot use {value_type.name}. It takes {names}."
            )
        if not isinstance(value_type, ValueEstimator):
            hyperparams = self._estimated_networks(value_type) | hyperparams
        self.value_estimator = make_estimator(value_type, **hyperparams)
        keys, defaults = vars(self.tensor_keys), vars(self._AcceptedKeys())
        # A ready-made estimator keeps its own names, except those that were set on the loss.
        ready_made = self.value_estimator is value_type
        self._share_keys({name: key for name, key in keys.items() if not ready_made or key != defaults[name]})
        return self

    def convert_to_functional(
        self,
        module: nn.Module | Sequence[nn.Module],
        module_name: str,
        expand_dim: int | None = None,
        create_target_params: bool = False,
        compare_against: Iterable[Tensor] | None = None,
    ) -> None:
        """Adopt a network, so that the loss trains it and an updater finds its target.

        Args:
            module: A TensorDict module, or for an ensemble a list of ``expand_dim`` modules with the same
                layers.
            module_name: The attribute under which the loss keeps it. Its weights are then
                ``<module_name>_params``, and its target's are ``target_<module_name>_params``.
            expand_dim: Train an ensemble of this many copies, and not the module itself.
            create_target_params: Make the target a copy, which only an updater moves. With False, the target
                is the live weights without their gradient.
            compare_against: Weights that belong to another network. This one shares them, and does not train
                them.
        """
        modules = list(module) if isinstance(module, (list, tuple)) else [module]
        if expand_dim is not None and expand_dim < 1:
            raise ValueError(f"An ensemble needs at least one member, not {expand_dim}.")
        if isinstance(module, (list, tuple)) and len(modules) != expand_dim:
            raise ValueError(
                f"{module_name} is a list of {len(modules)} networks, where {expand_dim or 'one'} "
                "was expected. Set num_qvalue_nets to its length, or pass one network."
            )
        for member in modules:
            if not isinstance(member, nn.Module) or not hasattr(member, "in_keys"):
                raise TypeError(
                    f"{module_name} must be a TensorDict module, not a {type(member).__name__}. "
                    "Wrap it: TensorDictModule(network, in_keys=[...], out_keys=[...])."
                )
        first: Any = modules[0]
        if expand_dim is None:
            weights = Weights(first, compare_against or ())
            self.add_module(module_name, first)
        else:
            weights = EnsembleWeights(modules, expand_dim, compare_against or ())  # type: ignore[arg-type]
            self.__dict__[module_name] = first
        self.add_module(f"{module_name}_weights", weights)
        self.add_module(f"target_{module_name}_weights", TargetWeights(weights, delayed=create_target_params))
        self._plan(module_name)

    def __getattr__(self, name: str) -> Any:
        if name.endswith("_params") and name.removesuffix("_params") in self.__dict__.get("_networks", ()):
            self._follow_edits()
            return self._networks[name.removesuffix("_params")].weights.as_tensordict()
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        kind = type(self)  # a user's subclass may read these itself
        if name in ("gamma", "lmbda") and kind.__module__.startswith("rollick.") and not hasattr(kind, name):
            warnings.warn(
                f"{kind.__name__}.{name} has no effect. Assign to its value_estimator.{name}.", stacklevel=2
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        self._follow_edits()  # since a copy's snapshots start afresh
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_snapshots" not in state:
            self._complete_old_pickle()

    def _complete_old_pickle(self) -> None:
        """Add what a pickle of release 0.1 lacks."""
        self._snapshots = {}
        for name in self._MIRRORED:
            setattr(self, name, getattr(self, name))
        for name in [name for name in self._networks if f"target_{name}" in self._networks]:
            self._plan(name)

    def _follow_edits(self) -> None:
        """Plan each network again that has been edited or replaced since it was last planned."""
        for name, snapshot in list(self._snapshots.items()):
            module = getattr(self, name)
            if module is not snapshot.module or not snapshot.is_current():
                for role in name, f"target_{name}":
                    self._networks[role].weights.follow(module)
                self._plan(name)

    def _plan(self, name: str) -> None:
        for role in name, f"target_{name}":
            self._networks[role] = Network(getattr(self, f"{role}_weights"))
        self._snapshots[name] = ModuleSnapshot(getattr(self, name))

    def _prepared(self, steps: BatchLike) -> Batch:
        """Return steps as the networks should read them. Every term begins here."""
        batch, keys = Batch.of(steps), self.tensor_keys
        self._follow_edits()
        actor = self._networks.get("actor_network") or next(iter(self._networks.values()))
        # An action or a value under "next" is no clash in itself, but one that the policy observes is.
        outputs = key_list(keys.action) + key_list(getattr(keys, "value", None))
        observed = [key for key in outputs if key in actor.in_keys]
        refuse_observations(batch, [*observed, *[getattr(keys, name) for name in self._RESERVED]], self)
        return with_restarts(batch) if self._is_recurrent() else batch

    def _renamed_action(self, actor: Network) -> list[Key] | None:
        """Return the key that `set_keys` gave to an actor's only action, if it gave one."""
        key = self.tensor_keys.action
        is_renamed = (
            key != "action" and not isinstance(key, list) and len(actor_plan_of(actor).action_keys) == 1
        )
        return [key] if is_renamed else None

    def _is_recurrent(self) -> bool:
        return any(network.is_recurrent for network in self._networks.values())

    def _estimated_networks(self, kind: ValueEstimators | type[ValueEstimator]) -> dict[str, Any]:
        """Return the networks that an estimator of this kind should call, by its keywords for them."""
        return {}

    def _share_keys(self, keys: dict[str, Any]) -> None:
        known = self.value_estimator.tensor_keys
        self.value_estimator.set_keys(**{name: key for name, key in keys.items() if hasattr(known, name)})

    def _mask(self, batch: Batch, shape: torch.Size) -> Tensor | None:
        """Return the flag of the rows that are not padding, lined up with ``shape``."""
        if self.loss_mask_key is None:
            return None
        mask = batch.get(("collector", "mask")) if self.loss_mask_key == "auto" else batch[self.loss_mask_key]
        return None if mask is None else per_row(mask, shape, "mask")

    def _reduce(self, loss: Tensor, batch: Batch, members_first: bool = False) -> Tensor:
        """Reduce the loss of each row, with importance weights and without padding."""
        weights = None
        if self.use_prioritized_weights:
            key = self.tensor_keys.priority_weight
            weights = batch.get(key) if self.use_prioritized_weights == "auto" else batch[key]
        shape = loss.shape[1:] if members_first else loss.shape
        mask = self._mask(batch, shape)
        if weights is not None:
            weights = per_row(weights, shape, "importance weights").to(loss.dtype)
            loss = loss * weights
        if mask is not None:
            loss = torch.where(mask, loss, 0.0)
            weights = mask.to(loss.dtype) if weights is None else weights * mask
        if self.reduction != "mean":
            return loss.sum() if self.reduction == "sum" else loss
        if weights is None:
            return loss.mean()
        return loss.sum() / weights.expand_as(loss).sum().clamp_min(torch.finfo(loss.dtype).tiny)

    def _mean(self, values: Tensor, batch: Batch) -> Tensor:
        """Return the mean of each row's ``values``, without padding, whatever the reduction."""
        mask = self._mask(batch, values.shape)
        if mask is None:
            return values.mean()
        return torch.where(mask, values, 0.0).sum() / mask.expand_as(values).sum().clamp_min(1)

    def _summaries(self, **summaries: Tensor) -> Terms:
        """Return numbers about the whole batch, for which an unreduced result may have no room."""
        has_room = self.reduction != "none" or self.scalar_output_mode == "non_tensor"
        return dict(summaries.items()) if has_room else {}


def one_of(name: str, value: Any, choices: Sequence[Any]) -> Any:
    """Return ``value`` if it is among ``choices``."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, not {value!r}.")
    return value


def per_row(factor: Tensor, shape: torch.Size, name: str) -> Tensor:
    """Line ``factor`` up with the leading dimensions of ``shape``, so that a row's agents share it."""
    if factor.shape[-1:] == (1,) and factor.shape != shape[: factor.ndim]:
        factor = factor.squeeze(-1)
    if factor.shape != shape[: factor.ndim]:
        raise RuntimeError(f"A loss of shape {list(shape)} cannot take {name} of shape {list(factor.shape)}.")
    return trailing(factor, len(shape))
