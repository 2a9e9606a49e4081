"""EnvPool's envs, which run in threads of their own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from rollick._core.checks import whole_number
from rollick._core.errors import import_extra
from rollick._core.layout import Frame, Layout
from rollick.data.specs.base import Device
from rollick.envs._engine.spec_set import ending_flags
from rollick.envs._engine.stepper import Stepper
from rollick.envs.base import EnvBase
from rollick.envs.libs._catalog import Catalog
from rollick.envs.libs._gym_vector import VectorSimulator
from rollick.envs.libs._spaces import require_own_keys, root_codec

__all__ = ["MultiThreadedEnv"]


class MultiThreadedEnv(EnvBase):
    """A batch of EnvPool's envs, which step in threads of their own. It needs the ``envpool`` extra.

    Weng et al. (2022), "EnvPool: A Highly Parallel Reinforcement Learning Environment Execution Engine".

    Args:
        num_workers: The number of envs.
        env_name: The task, such as ``"Pong-v5"``.
        create_env_kwargs: Keywords for ``envpool.make``, such as ``num_threads``.
        categorical_action_encoding: Whether a ``Discrete`` space holds an index rather than a one-hot vector.
        device: Where the env's tensors go. The simulator runs on the CPU.
    """

    available_envs = Catalog(lambda: import_extra("envpool", "envpool").list_all_envs())
    """EnvPool's tasks."""
    _uses_numpy = True

    def __init__(
        self,
        num_workers: int,
        env_name: str,
        *,
        create_env_kwargs: Mapping[str, Any] | None = None,
        categorical_action_encoding: bool = False,
        device: Device = None,
    ) -> None:
        options = dict(create_env_kwargs or {})
        num_workers = whole_number("The number of envs", num_workers)
        if env_name not in import_extra("envpool", "envpool").list_all_envs():
            raise ValueError(f"EnvPool has no task {env_name!r}. envpool.list_all_envs() gives them.")
        if options.get("batch_size", num_workers) != num_workers or options.get("max_num_players", 1) != 1:
            raise ValueError(
                "All envs must step together, with one player each. Remove batch_size and max_num_players from "
                f"create_env_kwargs, got {options}."
            )
        super().__init__(device=device, batch_size=(num_workers,))
        self.num_workers, self.env_name = num_workers, env_name
        seed = options.pop("seed", None)
        self._simulator = _Pool(env_name, num_workers, options, categorical_action_encoding)
        if seed is not None:
            self._simulator.seed(seed, static_seed=False)
        require_own_keys(self._simulator.observations.specs, self._simulator.actions.specs)
        self.observation_spec = self._simulator.observations.spec()
        self.action_spec = self._simulator.actions.spec()
        self.done_spec = ending_flags(num_workers)

    def extra_repr(self) -> str:
        return repr(self.env_name)

    def render(self) -> np.ndarray:
        """Return a ``[height, width, 3]`` image of the first env.

        It needs ``create_env_kwargs={"render_mode": "rgb_array"}``.
        """
        return self._simulator.env.render()[0]

    def _bind(self, layout: Layout) -> Stepper:
        return Stepper(layout, self._simulator.reset, self._simulator.step, actions_only=True)

    def _seed(self, seed: int, static_seed: bool) -> int:
        return self._simulator.seed(seed, static_seed)

    def _last_infos(self, rows: Sequence[int], keys: Sequence[str] | None) -> list[dict[str, Any]]:
        return [self._simulator.last_info(row, keys) for row in rows]

    def _save_state(self) -> Any:
        return self._simulator.state_dict()

    def _load_state(self, state: Any) -> bool:
        return self._simulator.load_state_dict(state)

    def _close(self) -> None:
        self._simulator.env.close()


class _Pool(VectorSimulator):
    def __init__(self, task: str, rows: int, options: dict[str, Any], categorical: bool) -> None:
        self.task, self.options = task, {**options, "num_envs": rows}
        _require_single_agent_task(task, self.options)
        pool = self._made([0] * rows)
        if pool.metadata.get("autoreset_mode") is AutoresetMode.SAME_STEP:
            pool.close()
            raise ValueError(
                f"EnvPool's {task!r} resets in the step that ends an episode and drops the final observation. "
                "Use the task id without 'AutoReset', and do not pass auto_reset=True."
            )
        observations = root_codec(pool.observation_space, "observation", categorical, (rows,))
        super().__init__(pool, observations, root_codec(pool.action_space, "action", categorical, (rows,)))

    def _made(self, seeds: list[int]) -> Any:
        envpool = import_extra("envpool", "envpool")
        return envpool.make_gymnasium(self.task, seed=[seed % 2**31 for seed in seeds], **self.options)

    def reseed(self, seeds: list[int]) -> None:
        self.env.close()  # a pool's seeds are fixed when it is made
        self.env = self._made(seeds)

    def reset_rows(self, marked: np.ndarray, kwargs: dict[str, Any]) -> Frame:
        if kwargs:
            raise TypeError(f"EnvPool's reset takes no {list(kwargs)}. Give them in create_env_kwargs.")
        observation, info = self.env.reset(np.flatnonzero(marked).astype(np.int32))
        source = np.zeros(self.rows, np.int64)  # it returns only those rows; the others may hold anything
        source[info["env_id"]] = np.arange(len(info["env_id"]))
        return self.observations.read(_rows_of(observation, source))


def _require_single_agent_task(task: str, options: Mapping[str, Any]) -> None:
    """Raise ValueError unless the task has one player and a scalar reward."""
    # An override of max_num_players would hide the task's player count, and EnvPool aborts if it is too low.
    overrides = {name: value for name, value in options.items() if name != "max_num_players"}
    spec = import_extra("envpool", "envpool").make_spec(task, **overrides)
    if spec.config.max_num_players != 1:
        raise ValueError(
            f"EnvPool's {task!r} has {spec.config.max_num_players} players, and MultiThreadedEnv supports one. "
            "For a multi-agent env, use PettingZooEnv or VmasEnv."
        )
    if reward_shape := list(spec.state_array_spec["reward"].shape[1:]):
        raise ValueError(
            f"EnvPool's {task!r} has rewards of shape {reward_shape}, and MultiThreadedEnv expects a scalar. "
            "Use a single-objective task."
        )


def _rows_of(value: Any, rows: np.ndarray) -> Any:
    return (
        {key: _rows_of(part, rows) for key, part in value.items()} if isinstance(value, dict) else value[rows]
    )
