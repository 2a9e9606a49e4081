"""An env's spec and key properties, all of them views of its one `SpecSet`."""

from __future__ import annotations

from typing import Any

import torch

from rollick._core.keys import Key, path_of, sibling
from rollick.data.specs import Composite, TensorSpec
from rollick.envs._engine.spec_set import SpecSet


def _spec(name: str, *, full: bool = True, unbatched: bool = False) -> Any:
    def get(env: SpecAccess) -> TensorSpec:
        specs = env._shown_specs
        spec = getattr(specs, name)
        if not full and not spec.locked and spec.is_empty():  # read within __init__
            specs = specs.copy()
            specs.add_defaults()
            spec = getattr(specs.seal(), name)
        if unbatched and env.batch_size:
            spec = spec[(0,) * len(env.batch_size)]
        return spec[name] if not full and list(spec) == [name] and name != "done" else spec

    def set_(env: SpecAccess, spec: TensorSpec | None) -> None:
        if spec is not None and not isinstance(spec, TensorSpec):
            raise TypeError(f"{name}_spec takes a spec, such as Unbounded or Composite, not {spec!r}.")
        if spec is not None and unbatched:
            spec = spec.expand(*env.batch_size, *spec.shape)
        entries = spec.copy() if isinstance(spec, Composite) else {} if spec is None else {name: spec}
        specs = env._shown_specs.copy()
        setattr(specs, name, Composite(entries, shape=env.batch_size, device=env.device))
        specs.complete_flags()
        env._set_specs(specs)

    what = "as a Composite" if full or name == "done" else f"as a Composite unless {name!r} is its only key"
    return property(get, set_, doc=f"The {name} spec{', for one row' if unbatched else ''}, {what}.")


def _keys(name: str) -> Any:
    def get(env: SpecAccess) -> list[Key]:
        return sorted(
            getattr(env._specs, name).keys(include_nested=True, leaves_only=True),
            key=lambda key: (len(path_of(key)), path_of(key)),
        )

    return property(get, doc=f"The leaf keys of the {name} spec, outer ones first.")


def _key(name: str) -> Any:
    def get(env: SpecAccess) -> Key:
        keys = env._specs.done_keys() if name == "done" else getattr(env, f"{name}_keys")
        if len(keys) != 1:
            raise KeyError(f"This env has the {name} keys {keys}, not exactly one. Use {name}_keys.")
        return keys[0]

    return property(get, doc=f"The only {name} key.")


class SpecAccess:
    """Specs are read and assigned through these properties. After ``__init__`` they cannot change in place."""

    full_observation_spec = observation_spec = _spec("observation")
    full_observation_spec_unbatched = observation_spec_unbatched = _spec("observation", unbatched=True)
    full_state_spec = state_spec = _spec("state")
    full_state_spec_unbatched = state_spec_unbatched = _spec("state", unbatched=True)
    full_action_spec = _spec("action")
    full_action_spec_unbatched = _spec("action", unbatched=True)
    action_spec = _spec("action", full=False)
    action_spec_unbatched = _spec("action", full=False, unbatched=True)
    full_reward_spec = _spec("reward")
    full_reward_spec_unbatched = _spec("reward", unbatched=True)
    reward_spec = _spec("reward", full=False)
    reward_spec_unbatched = _spec("reward", full=False, unbatched=True)
    full_done_spec = _spec("done")
    full_done_spec_unbatched = _spec("done", unbatched=True)
    done_spec = _spec("done", full=False)
    done_spec_unbatched = _spec("done", full=False, unbatched=True)

    observation_keys = _keys("observation")
    state_keys = _keys("state")
    action_keys = _keys("action")
    reward_keys = _keys("reward")
    done_keys = _keys("done")
    action_key = _key("action")
    reward_key = _key("reward")
    done_key = _key("done")

    @property
    def reset_keys(self) -> list[Key]:
        """The keys of the masks that ask for a partial reset: one for each group with done flags."""
        return [sibling(key, "_reset") for key in self.done_keys if path_of(key)[-1] == "done"]

    @property
    def input_spec(self) -> Composite:
        """The state and action specs, as ``full_state_spec`` and ``full_action_spec``."""
        return bundle(self._specs, "state", "action").lock_()

    @property
    def output_spec(self) -> Composite:
        """The observation, done and reward specs, as ``full_observation_spec`` and so on."""
        return bundle(self._specs, "observation", "done", "reward").lock_()

    @property
    def input_spec_unbatched(self) -> Composite:
        """`input_spec` for one row."""
        return self.input_spec[(0,) * len(self.batch_size)]

    @property
    def output_spec_unbatched(self) -> Composite:
        """`output_spec` for one row."""
        return self.output_spec[(0,) * len(self.batch_size)]

    @property
    def specs(self) -> Composite:
        """`input_spec` and `output_spec`."""
        return Composite(
            output_spec=self.output_spec, input_spec=self.input_spec, shape=self.batch_size
        ).lock_()

    batch_size: torch.Size
    device: torch.device | None

    @property
    def _specs(self) -> SpecSet:
        """The sealed specs."""
        raise NotImplementedError

    @property
    def _shown_specs(self) -> SpecSet:
        """The specs that the properties show, which within ``__init__`` are an open draft."""
        raise NotImplementedError

    def _set_specs(self, specs: SpecSet) -> None:
        raise NotImplementedError


def bundle(specs: SpecSet, *names: str) -> Composite:
    """Return the named specs as one, in the form of ``input_spec`` and ``output_spec``."""
    return Composite({f"full_{name}_spec": getattr(specs, name) for name in names}, shape=specs.batch_size)
