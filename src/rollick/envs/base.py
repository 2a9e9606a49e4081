"""The base class of every env."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn

from rollick._core.checks import whole_number
from rollick._core.layout import Frame, Layout
from rollick._core.seeds import checked_seed, derive_seed, fresh_seed
from rollick.data.specs import Composite
from rollick.data.specs.base import Device, size_of
from rollick.envs._engine.acting import PLAIN_STEPS, PolicyActions, RandomActions
from rollick.envs._engine.auto_reset import AutoReset
from rollick.envs._engine.binding import Binding, Engine
from rollick.envs._engine.bound_env import BoundEnv
from rollick.envs._engine.episodes import Episodes, carry
from rollick.envs._engine.loop import Acting, take_steps, truncate
from rollick.envs._engine.padding import FirstEpisodes
from rollick.envs._engine.spec_set import SpecSet
from rollick.envs._engine.stepper import overrides
from rollick.envs._step_mdp import step_mdp

if TYPE_CHECKING:
    from rollick.envs.transforms import Transform, TransformedEnv


class EnvBase(BoundEnv):
    """The base class of every env. An env takes and returns TensorDicts, and its specs say what they hold.

    A subclass sets ``observation_spec`` and ``action_spec`` in ``__init__``, and defines `_reset`, `_step` and
    `_set_seed`. The reward, ``done`` and ``terminated`` have default specs.

    Args:
        device: Where the env's tensors go. By default they stay where they were made.
        batch_size: The leading dimensions of every value, for an env that simulates several rows at once. By
            default there are none.
        allow_done_after_reset: Whether `_reset` may return an episode that is done already. By default that raises.
        auto_reset: Declares that the env resets itself, so that on a done step it returns the next episode's first
            observation. Every subclass takes this keyword and the next, without naming them.
        auto_reset_replace: Whether the observations under ``"next"`` of such a step are replaced with placeholders:
            NaN, -1 or False.

    Example:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from rollick.data import Bounded, Composite, Unbounded
        >>> from rollick.envs import EnvBase
        >>> class Walk(EnvBase):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.observation_spec = Composite(position=Unbounded(1))
        ...         self.action_spec = Bounded(-1, 1, (1,))
        ...
        ...     def _reset(self, tensordict):
        ...         return TensorDict(position=torch.zeros(1))
        ...
        ...     def _step(self, tensordict):
        ...         position = tensordict["position"] + tensordict["action"]
        ...         return TensorDict(position=position, reward=position, terminated=position >= 3)
        ...
        ...     def _set_seed(self, seed):
        ...         pass  # it draws no random numbers
        >>> steps = Walk().rollout(10, lambda step: step.set("action", torch.ones(1)))
        >>> steps["next", "position"].flatten()
        tensor([1., 2., 3.])
    """

    def __init__(
        self,
        *,
        device: Device = None,
        batch_size: Sequence[int] | None = None,
        allow_done_after_reset: bool = False,
        auto_reset: bool = False,
        auto_reset_replace: bool = True,
    ) -> None:
        nn.Module.__init__(self)
        place = None if device is None else torch.device(device)
        self._engine = Engine(SpecSet.empty(size_of(batch_size), place), place, allow_done_after_reset)
        if auto_reset:
            self._engine.auto_reset = AutoReset(auto_reset_replace)

    @property
    def batch_size(self) -> torch.Size:
        """The leading dimensions of every value."""
        return self._engine.specs.batch_size

    @batch_size.setter
    def batch_size(self, batch_size: Sequence[int]) -> None:
        size = size_of(batch_size)
        self._set_specs(self._shown_specs.map(lambda spec: Composite(spec.copy(), shape=size)))

    @property
    def device(self) -> torch.device | None:
        """Where the env's tensors are, or None if they stay where they were made."""
        return self._engine.device

    @device.setter
    def device(self, device: Device) -> None:
        self._engine.device = None if device is None else torch.device(device)
        self._set_specs(self._shown_specs.map(lambda spec: spec.to(device)))

    @property
    def is_closed(self) -> bool:
        """Whether `close` has been called."""
        return self._engine.is_closed

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move the env's specs, parameters and outputs to a device, and return the env.

        ``*args`` and ``**kwargs`` are those of ``torch.nn.Module.to``. A dtype changes only parameters and buffers.
        """
        device = torch.empty(0, device="cpu").to(*args, **kwargs).device
        if kwargs.get("device") is not None or not all(isinstance(arg, torch.dtype) for arg in args):
            self.device = device
        return super().to(*args, **kwargs)

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int:
        """Seed the env, its random actions and torch's global generator.

        Args:
            seed: The seed of a single env, or of a batch's first row. Each further row gets one that is hashed from
                the one before. By default it is drawn from torch's global generator.
            static_seed: Whether every row gets ``seed`` itself.

        Returns:
            A seed for the next env, which no row has used. With ``static_seed`` it is ``seed``.
        """
        self._refuse_if_closed()
        seed = fresh_seed() if seed is None else checked_seed(seed)
        engine = self._engine
        if engine.auto_reset is not None:
            engine.auto_reset.held = {}
        engine.generator = torch.Generator().manual_seed(derive_seed(seed, "actions"))
        torch.manual_seed(seed)
        return self._seed(seed, static_seed)

    def reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        """Start new episodes, and return their first observations and done flags.

        Args:
            tensordict: An input for the reset, which is updated with the result and returned. If it has a
                ``"_reset"`` mask, only the marked rows start again, and the others keep their values.
            **kwargs: Keywords for the env's own reset, such as Gymnasium's ``options``.
        """
        episodes = self._open(tensordict).episodes
        layout = episodes.layout
        given = None if tensordict is None else layout.frame_of(tensordict)
        result = layout.tensordict_of(episodes.reset(given, **kwargs))
        if tensordict is None:
            return result
        tensordict.exclude("_reset", *(group.reset for group in layout.done_groups), inplace=True)
        return tensordict.update(result)

    def step(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Apply the action in ``tensordict``, and return that same TensorDict with the result under ``"next"``."""
        episodes = self._started(tensordict).episodes
        return _step(episodes, tensordict)[0]

    def step_and_maybe_reset(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        """Apply the action in ``tensordict``, and prepare the step after it.

        Returns:
            The step, as `step` gives it, and the input of the next step, in which the rows that ended are reset.
        """
        episodes = self._started(tensordict).looped
        tensordict, frame, after = _step(episodes, tensordict)
        episodes.latest = episodes.restart(carry(frame, after, episodes.left_behind(frame, after)))
        return tensordict, episodes.layout.tensordict_of(episodes.latest)

    def step_mdp(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        """Return the input of the step that follows ``next_tensordict``, which is a result of `step`.

        This is `rollick.envs.step_mdp`, with this env's own reward and action keys. It resets nothing.
        """
        layout = self._open(next_tensordict).episodes.layout
        left_out = [*layout.rewards, *layout.placeholders]
        return step_mdp(next_tensordict, reward_keys=left_out, action_keys=list(layout.actions))

    def any_done(self, tensordict: TensorDictBase) -> bool:
        """Return whether the done flags at the root of ``tensordict`` call for a reset of any row."""
        return any(
            tensordict[group.done].any() for group in self._open(tensordict).episodes.layout.reset_groups
        )

    def maybe_reset(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Return a copy of ``tensordict`` with a new episode in each row that is done, or itself if none is."""
        if not self.any_done(tensordict):
            return tensordict
        episodes = self._open(tensordict).looped
        episodes.latest = episodes.restart(episodes.layout.frame_of(tensordict))
        return episodes.layout.tensordict_of(episodes.latest)

    def numel(self) -> int:
        """Return the number of rows."""
        return self.batch_size.numel()

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Return ``tensordict`` with random actions written into it, or a new TensorDict with only those."""
        binding = self._open(tensordict)
        layout = binding.episodes.layout
        masks = {key: binding.episodes.latest.get(key) for key in binding.specs.action_masks.values()}
        if tensordict is not None:
            masks = {key: tensordict.get(key, latest) for key, latest in masks.items()}
        if any(mask is None for mask in masks.values()):
            raise RuntimeError("This env masks its actions. Call reset before drawing one.")
        drawn = RandomActions(binding.specs, layout, self._engine.generator, 1)(masks)
        actions = layout.tensordict_of({key: drawn[key] for key in layout.actions})
        return actions if tensordict is None else tensordict.update(actions)

    def rand_step(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Return a step with random actions, taken from ``tensordict``, or by default from where the env is."""
        if tensordict is None:
            episodes = self._started(None).episodes
            tensordict = episodes.layout.tensordict_of(episodes.latest)
        return self.step(self.rand_action(tensordict))

    def rollout(
        self,
        max_steps: int,
        policy: Callable[..., Any] | None = None,
        callback: Callable[[EnvBase, TensorDictBase], Any] | None = None,
        *,
        auto_reset: bool = True,
        auto_cast_to_device: bool = False,
        break_when_any_done: bool = True,
        break_when_all_done: bool = False,
        return_contiguous: bool = True,
        tensordict: TensorDictBase | None = None,
        set_truncated: bool = False,
        trust_policy: bool = False,
    ) -> TensorDict:
        """Run a policy, or random actions, and return the steps with the shape ``[*batch_size, time]``.

        Args:
            max_steps: The most steps to take.
            policy: A TensorDict module or function, or a plain module from observation to action. By default the
                actions are random.
            callback: A function that is called as ``callback(env, tensordict)`` between steps. It gets the next
                step's input, which it may edit. If the rollout stops for no episode's end, it gets the step just
                taken instead.
            auto_reset: Whether to reset first. If not, ``tensordict`` is the first step's input.
            auto_cast_to_device: Whether to move the policy's inputs to the device of its parameters.
            break_when_any_done: Whether to stop as soon as an episode ends. If not, that row is reset and goes on.
            break_when_all_done: Whether to stop only once each row's first episode has ended, whatever
                ``break_when_any_done`` says. A row that ends early is padded with its last observation, its done
                flags and no reward, and a batch gets ``("collector", "mask")``, which is false on the padding.
            return_contiguous: Accepted for TorchRL's sake, and ignored. The result is always contiguous.
            tensordict: The input of the first reset, or of the first step.
            set_truncated: Whether to mark the last step as truncated and done.
            trust_policy: Accepted for TorchRL's sake, and ignored.
        """
        max_steps = whole_number("max_steps", max_steps)
        if tensordict is None and not auto_reset:
            raise RuntimeError("With auto_reset=False, give the first step's input: tensordict=env.reset().")
        binding = self._open(tensordict) if auto_reset else self._started(tensordict)
        layout = binding.looped.layout
        if set_truncated and any(group.truncated not in layout.flags for group in layout.reset_groups):
            raise RuntimeError("set_truncated needs a 'truncated' flag. Add one to the env's done_spec.")
        given = None if tensordict is None else layout.frame_of(tensordict)
        frame = {**layout.cleared_flags, **(given or {})}
        if auto_reset:
            frame.update(binding.looped.reset(given))
            binding = self._binding(layout.batch_size)  # the reset may have assigned a spec
        for key in ("next", "_reset", *(group.reset for group in layout.done_groups)):
            frame.pop(key, None)

        weights = policy.parameters() if auto_cast_to_device and isinstance(policy, nn.Module) else ()
        act = self._acting(binding, policy, max_steps, next((weight.device for weight in weights), None))
        if callback is None and isinstance(act, PolicyActions):  # a callback may edit the policy
            act.replay_after(PLAIN_STEPS)
        stops = bool(break_when_any_done or break_when_all_done)
        between = None if callback is None else self._calling(callback, layout, stops)
        firsts = FirstEpisodes(layout) if break_when_all_done else None
        until = None if firsts is None else firsts.have_ended
        steps = take_steps(binding.looped, frame, act, max_steps, self.device, stops, between, until=until)
        if set_truncated:
            truncate(steps.columns, layout, -1)
        if firsts is not None:
            steps.columns = firsts.padded(steps.columns)
        return steps.tensordict(layout, self.device)

    def append_transform(self, transform: Transform | Callable[..., Any]) -> TransformedEnv:
        """Return a `TransformedEnv` that applies ``transform`` to this env."""
        from rollick.envs.transforms.env import TransformedEnv

        return TransformedEnv(self, transform)

    def fake_tensordict(self) -> TensorDict:
        """Return a TensorDict of zeros with the keys, shapes and dtypes of one step."""
        specs = self._specs
        root, after = (Composite(shape=self.batch_size, device=self.device) for _ in range(2))
        for spec in (specs.state, specs.action, specs.observation, specs.done):
            root.update(spec)
        for spec in (specs.observation, specs.reward, specs.done, specs.placeholders()):
            after.update(spec)
        return root.set("next", after).zero()

    def check_env_specs(self, *args: Any, **kwargs: Any) -> None:
        """Run `rollick.envs.check_env_specs` on this env, with ``*args`` and ``**kwargs`` as its other arguments."""
        from rollick.envs.checking import check_env_specs

        check_env_specs(self, *args, **kwargs)

    def close(self, *, raise_if_closed: bool = False) -> None:
        """Release the env's resources. Closing it again does nothing, or with ``raise_if_closed`` raises."""
        if raise_if_closed:
            self._refuse_if_closed()
        self._engine.may_reopen = False
        if not self._engine.is_closed:
            self._engine.is_closed = True
            self._engine.bindings.clear()
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        specs = self._specs
        names = ("observation", "action", "reward")
        leaves = [
            item
            for name in names
            for item in getattr(specs, name).items(include_nested=True, leaves_only=True)
        ]
        head = [part for part in (self.extra_repr(), f"batch_size={tuple(self.batch_size)}") if part]
        lines = [", ".join(head), *(f"{key!r}: {spec!r}" for key, spec in leaves)]
        return f"{type(self).__name__}(\n" + "".join(f"    {line},\n" for line in lines) + ")"

    @property
    def _may_step(self) -> bool:
        # A stateless env is given all that it needs in each step's input.
        is_stateless = not self.batch_locked or not (self._uses_numpy or self._specs.state.is_empty())
        return self._engine.is_started or is_stateless

    def _refuse_if_closed(self) -> None:
        if not self.is_closed:
            return
        engines = [part._engine for part in self.modules() if isinstance(part, EnvBase)]
        if not all(engine.may_reopen for engine in engines if engine.is_closed):
            raise RuntimeError(
                f"This {type(self).__name__} is closed. Make a new one, or if a collector closed it, "
                "use collector.shutdown(close_env=False)."
            )
        for engine in engines:
            engine.is_closed = engine.may_reopen = False

    def _open(self, tensordict: TensorDictBase | None) -> Binding:
        self._refuse_if_closed()
        if tensordict is not None and not isinstance(tensordict, TensorDictBase):
            raise TypeError(
                f"An env takes a TensorDict, not {type(tensordict).__name__}. Start from env.reset()."
            )
        return self._binding(self._batch_size_of(tensordict))

    def _started(self, tensordict: TensorDictBase | None) -> Binding:
        binding = self._open(tensordict)
        if not self._may_step:
            raise RuntimeError(f"This {type(self).__name__} has not been reset. Call reset before step.")
        return binding

    def _acting(
        self, binding: Binding, policy: Any, steps: int, device: torch.device | None = None
    ) -> Acting:
        if policy is None and not overrides(self, EnvBase, "rand_action"):
            return RandomActions(binding.specs, binding.looped.layout, self._engine.generator, steps)
        own = vars(type(policy)).get("_drawn_specs")  # a RandomPolicy, and no subclass of it
        shapes = own and {key: spec.shape for key, spec in own(policy).items()}
        if shapes == {key: leaf.shape for key, leaf in binding.looped.layout.actions.items()}:
            return RandomActions(binding.specs, binding.looped.layout, None, steps, own(policy))
        policy = self.rand_action if policy is None else policy
        return PolicyActions(policy, binding.specs, binding.looped.layout, device)

    def _calling(self, callback: Callable[..., Any], layout: Layout, edits: bool) -> Callable[..., Frame]:
        def between(frame: Frame, after: Frame, following: Frame) -> Frame:
            if not edits:
                callback(self, layout.tensordict_of({**frame, "next": after}))
                return following
            tensordict = layout.tensordict_of({**{key: frame[key] for key in layout.actions}, **following})
            callback(self, tensordict)
            return {key: value for key, value in layout.frame_of(tensordict).items() if key in following}

        return between

    def _looped(self, episodes: Episodes) -> Episodes:
        stepper, layout = episodes.stepper, episodes.layout

        def reset(request: Frame | None, **kwargs: Any) -> Frame:
            return layout.frame_of(self.reset(request and layout.tensordict_of(request), **kwargs))

        def step(frame: Frame) -> Frame:
            return layout.frame_of(self.step(layout.tensordict_of(frame)))["next"]

        own = {
            name: call for name, call in (("reset", reset), ("step", step)) if overrides(self, EnvBase, name)
        }
        return Episodes(replace(stepper, **own)) if own else episodes  # type: ignore[arg-type]


def _step(episodes: Episodes, tensordict: TensorDictBase) -> tuple[TensorDictBase, Frame, Frame]:
    """Take a step, and return it in ``tensordict`` and as two frames."""
    layout = episodes.layout
    given = layout.frame_of(tensordict)
    frame, after = episodes.step(given)
    if frame is not given:
        tensordict.update(layout.tensordict_of(frame))
    return tensordict.set("next", layout.tensordict_of(after)), frame, after
