"""Gymnasium's envs."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
from collections.abc import Sequence
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from rollick._core.checks import whole_number
from rollick._core.errors import SpecError, import_extra
from rollick._core.layout import Frame, Layout
from rollick.data.specs.base import Device
from rollick.envs._engine.spec_set import ending_flags
from rollick.envs._engine.stepper import Stepper
from rollick.envs.base import EnvBase
from rollick.envs.libs._backend import gym_backend, set_gym_backend
from rollick.envs.libs._catalog import Catalog
from rollick.envs.libs._gym_single import SingleSimulator
from rollick.envs.libs._gym_statistics import layers_of, what_is_normalized
from rollick.envs.libs._gym_vector import VectorSimulator, require_true_steps
from rollick.envs.libs._infos import BaseInfoDictReader, InfoReading, default_info_dict_reader
from rollick.envs.libs._masks import MASK, mask_reader, vector_has_mask, without_mask_entry
from rollick.envs.libs._spaces import Codec, codec_of, require_own_keys, root_codec

__all__ = ["GymEnv", "GymWrapper", "gym_backend", "set_gym_backend"]

_MUJOCO_TASKS = "gymnasium.envs.mujoco."


class GymWrapper(EnvBase):
    """An adapter for a Gymnasium env that you have made already. A vector env becomes a batch.

    Attributes that the adapter lacks are looked up on the env.

    Args:
        env: The Gymnasium env or vector env. Closing the adapter closes it.
        categorical_action_encoding: Whether a ``Discrete`` space, of actions or of observations, holds an index
            rather than a one-hot vector.
        from_pixels: Whether to put what the env renders under ``"pixels"``. The env must have been made with
            ``render_mode="rgb_array"``, unless its observation is a picture already.
        pixels_only: Whether ``"pixels"`` then replaces the env's own observation.
        frame_skip: How many times each action is applied. The rewards are summed. A vector env allows only 1.
        action_mask: Whether to show the env's mask of legal actions, if it has one, as the observation
            ``"action_mask"``, which random actions then obey. By default, a mask in ``info`` or from
            ``action_masks()`` is ignored with a warning. False turns that warning off.
        device: Where the env's tensors go. The simulator runs on the CPU.
    """

    available_envs = Catalog(lambda: list(gymnasium.registry))
    """The ids that Gymnasium knows."""
    _uses_numpy = _actions_only = True

    def __init__(
        self,
        env: gymnasium.Env | VectorEnv,
        categorical_action_encoding: bool = False,
        *,
        from_pixels: bool = False,
        pixels_only: bool = False,
        frame_skip: int = 1,
        action_mask: bool | None = None,
        device: Device = None,
    ) -> None:
        if not isinstance(env, (gymnasium.Env, VectorEnv)):
            raise TypeError(f"GymWrapper takes a Gymnasium env, not {env!r}. For an id, use GymEnv.")
        frame_skip = whole_number("frame_skip", frame_skip)
        batch = (env.num_envs,) if isinstance(env, VectorEnv) else ()
        if batch:
            require_true_steps(env, frame_skip, from_pixels)
        super().__init__(device=device, batch_size=batch)
        action_space = env.single_action_space if isinstance(env, VectorEnv) else env.action_space
        actions = root_codec(action_space, "action", categorical_action_encoding, batch)
        codec_for = functools.partial(
            _observation_codec, env, from_pixels, pixels_only, categorical_action_encoding, batch
        )
        self._env: Any = env
        self._simulator: Any
        if isinstance(env, VectorEnv):
            observations = codec_for(env.single_observation_space)
            is_masked = bool(action_mask) and vector_has_mask(env, observations.specs, actions.specs)
            self._simulator = VectorSimulator(env, observations, actions)
            shown = observations.spec()
        else:
            # A generator that was given no seed draws 128 bits from the system.
            is_seeded = env.unwrapped.np_random_seed < 2**64
            masks = mask_reader(env, actions.specs, is_seeded) if action_mask else None
            space, is_masked = env.observation_space, masks is not None
            observations = codec_for(without_mask_entry(space) if masks and masks.is_observed else space)
            self._simulator = SingleSimulator(env, observations, actions, masks, frame_skip, is_seeded)
            self._simulator.warns_of_masks = action_mask is None
            shown = observations.spec().update({MASK: masks.spec} if masks else {})
        require_own_keys(observations.specs, actions.specs)
        self.frame_skip = frame_skip
        self.from_pixels = "pixels" in observations.specs
        self.observation_spec = shown
        self.action_spec = actions.spec()
        self.done_spec = ending_flags(*batch)
        self._engine.specs.action_masks = dict.fromkeys(actions.specs, MASK) if is_masked else {}
        self._engine.specs.normalized = what_is_normalized(env)

    @property
    def info_dict_reader(self) -> list[BaseInfoDictReader]:
        """The readers that `set_info_dict_reader` has added."""
        infos = self._simulator.infos
        return [] if infos is None else list(infos.readers)

    def set_info_dict_reader(
        self, info_dict_reader: BaseInfoDictReader | None = None, ignore_private: bool = True
    ) -> Self:
        """Add entries of ``info`` to the observations, and return this env. Call this before the env is used.

        Args:
            info_dict_reader: What reads the entries. The default takes every number. To see which there are, it
                resets the env and takes one step.
            ignore_private: Whether the default reader leaves out names that start with an underscore.
        """
        reader = info_dict_reader or default_info_dict_reader(ignore_private=ignore_private)
        if not isinstance(reader, BaseInfoDictReader):
            raise TypeError(
                f"An info reader is a BaseInfoDictReader, such as default_info_dict_reader, not {reader!r}."
            )
        if isinstance(reader, default_info_dict_reader) and reader.info_spec is None:
            reader._discover(self._some_infos(), len(self.batch_size))
        earlier = self._simulator.infos
        infos = InfoReading([*self.info_dict_reader, reader], tuple(self.batch_size))
        added = [key for key in infos.specs if earlier is None or key not in earlier.specs]
        require_own_keys(added, self.action_keys)
        if clashes := [key for key in added if key in self.observation_spec]:
            raise SpecError(f"The env has the observations {clashes} already. Give the reader other keys.")
        self.observation_spec = self.observation_spec.copy().update(infos.specs)
        self._simulator.infos = infos
        self._engine.is_started = False
        return self

    def auto_register_info_dict(
        self, ignore_private: bool = True, *, info_dict_reader: BaseInfoDictReader | None = None
    ) -> Self:
        """Call `set_info_dict_reader` with ``info_dict_reader`` and ``ignore_private``, and return this env."""
        return self.set_info_dict_reader(info_dict_reader, ignore_private)

    def _some_infos(self) -> list[dict[str, Any]]:
        """Return the infos of a reset and of a step, and leave later episodes to the env's own seed."""
        env, simulator = self._env, self._simulator
        if not self.batch_size and simulator.is_seeded and simulator.waiting_seed is None:
            simulator.seed(int(env.unwrapped.np_random.integers(2**31)))
        elif self.batch_size and simulator.last_seed is not None and simulator.waiting_seeds is None:
            simulator.seed(simulator.last_seed, static_seed=False)
        space = copy.deepcopy(env.action_space)
        space.seed(0)
        return [env.reset(seed=0)[1], env.step(space.sample())[4]]

    def _inner_attribute(self, name: str) -> Any:
        layers = layers_of(self._env)
        return getattr(next((layer for layer in layers if hasattr(layer, name)), layers[-1]), name)

    def extra_repr(self) -> str:
        return getattr(getattr(self._env, "spec", None), "id", type(self._env.unwrapped).__name__)

    def _bind(self, layout: Layout) -> Stepper:
        return Stepper(layout, self._simulator.reset, self._simulator.step, actions_only=True)

    def _set_seed(self, seed: int) -> None:
        self._simulator.seed(seed)

    def _seed(self, seed: int, static_seed: bool) -> int:
        return (
            self._simulator.seed(seed, static_seed) if self.batch_size else super()._seed(seed, static_seed)
        )

    def _last_infos(self, rows: Sequence[int], keys: Sequence[str] | None) -> list[dict[str, Any]]:
        return [self._simulator.last_info(row, keys) for row in rows]

    def _save_state(self) -> Any:
        return self._simulator.state_dict()

    def _load_state(self, state: Any) -> bool:
        return self._simulator.load_state_dict(state)

    def _close(self) -> None:
        self._env.close()


class GymEnv(GymWrapper):
    """A Gymnasium env, made from its id.

    A ``Box`` observation goes under ``"observation"``, or under ``"pixels"`` if it is a colour picture. Each entry
    of a ``Dict`` keeps its own name.

    Args:
        env_name: The id, such as ``"CartPole-v1"`` or ``"ALE/Pong-v5"``.
        categorical_action_encoding: Whether a ``Discrete`` space, of actions or of observations, holds an index
            rather than a one-hot vector.
        from_pixels: Whether to put what the env renders under ``"pixels"``.
        pixels_only: Whether ``"pixels"`` then replaces the env's own observation, as it does by default.
        frame_skip: How many times each action is applied. The rewards are summed. For an Atari game, this is the
            emulator's ``frameskip`` and replaces the id's own, so pass 4 for the usual setting.
        action_mask: Whether to show the env's mask of legal actions, as in `GymWrapper`.
        device: Where the env's tensors go. The simulator runs on the CPU.
        **kwargs: Keywords for ``gymnasium.make``, such as ``max_episode_steps`` or the env's own.

    Example:
        >>> from rollick.envs import GymEnv
        >>> env = GymEnv("Pendulum-v1")
        >>> env.reset()["observation"].shape
        torch.Size([3])
        >>> steps = env.rollout(1000)  # random actions, until the episode ends
        >>> steps["next", "reward"].shape
        torch.Size([200, 1])
    """

    def __init__(
        self,
        env_name: str,
        *,
        categorical_action_encoding: bool = False,
        from_pixels: bool = False,
        pixels_only: bool = True,
        frame_skip: int = 1,
        action_mask: bool | None = None,
        device: Device = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(env_name, str):
            raise TypeError(f"GymEnv takes an id, not {env_name!r}. For an env, use GymWrapper.")
        frame_skip = whole_number("frame_skip", frame_skip)
        repeats = frame_skip
        if _is_atari(env_name) and "frameskip" not in kwargs:
            kwargs["frameskip"], repeats = frame_skip, 1
        if str(getattr(gymnasium.registry.get(env_name), "entry_point", "")).startswith(_MUJOCO_TASKS):
            import_extra("mujoco", "mujoco")
        if from_pixels:
            kwargs.setdefault("render_mode", "rgb_array")
        kwargs.setdefault("disable_env_checker", True)  # the codecs check every step
        env = gymnasium.make(env_name, **kwargs)
        try:
            super().__init__(
                env,
                categorical_action_encoding,
                from_pixels=from_pixels,
                pixels_only=pixels_only,
                frame_skip=repeats,
                action_mask=action_mask,
                device=device,
            )
        except BaseException:
            env.close()
            raise
        self._simulator.is_seeded = False
        self.env_name = env_name
        self.frame_skip = frame_skip


class _Rendered(Codec):
    """What the env renders, beside its own observation or in its place."""

    def __init__(self, env: Any, own: Codec | None, batch: tuple[int, ...]) -> None:
        if env.render_mode != "rgb_array":
            raise ValueError(
                f"from_pixels needs an env made with render_mode='rgb_array', and this has {env.render_mode!r}."
            )
        env.reset()
        shape = np.shape(env.render())[len(batch) :]
        self.env, self.own, self.batch = env, own, batch
        self.pixels = codec_of(gymnasium.spaces.Box(0, 255, shape, np.uint8), "pixels", True, batch)
        self.specs = {**(own.specs if own else {}), **self.pixels.specs}

    def read(self, value: Any) -> Frame:
        return {**(self.own.read(value) if self.own else {}), **self.pixels.read(self.env.render())}


def _observation_codec(
    env: Any, from_pixels: bool, pixels_only: bool, categorical: bool, batch: tuple[int, ...], space: Any
) -> Codec:
    is_picture = (
        isinstance(space, gymnasium.spaces.Box)
        and space.dtype == np.uint8
        and space.shape[2:] == (3,)
        and (space.low.max(), space.high.min()) == (0, 255)
    )
    if from_pixels and pixels_only and not is_picture:
        return _Rendered(env, None, batch)
    own = root_codec(space, "pixels" if is_picture else "observation", categorical, batch)
    return _Rendered(env, own, batch) if from_pixels and "pixels" not in own.specs else own


def _is_atari(env_name: str) -> bool:
    """Tell whether an id is one of ale_py's, and have those registered if it may be."""
    module, _, name = env_name.rpartition(":")
    if name.startswith("ALE/") or module == "ale_py":
        import_extra("ale_py", "atari")
        return True
    if not module and name not in gymnasium.registry:
        with contextlib.suppress(ImportError):  # it also has ids such as PongNoFrameskip-v4
            importlib.import_module("ale_py")
    return name in gymnasium.registry and str(gymnasium.registry[name].entry_point).startswith("ale_py")
