"""Learn from samples of a fixed dataset. Here ``frames`` counts updates."""

import itertools
import warnings
from typing import cast

import torch
from torch import Tensor

from rollick._core.batch import Batch, next_entries
from rollick._core.keys import Key, join, path_of
from rollick.data import Bounded, TensorSpec
from rollick.data.datasets import MinariExperienceReplay
from rollick.data.datasets.minari_replay import UntrustedDatasetError
from rollick.envs.libs._masks import MASK
from rollick.envs.libs._spaces import root_codec
from rollick.training.agent.policy import Agent
from rollick.training.agent.specs import options_per_entry
from rollick.training.loops.base import Loop, Report
from rollick.training.loops.learner import Learner
from rollick.training.settings.families import OfflineSettings


class OfflineLoop(Loop):
    """The loop that learns from a Minari dataset, which it holds in memory. Its ``frames`` count updates.

    Its settings are `OfflineSettings`, and its minibatches are like those of `OffPolicyLoop`. Observations are
    standardised by the statistics of the whole dataset, if ``normalize_observations`` is on.

    Args:
        agent: The policy to train.
        learner: What makes the updates.
    """

    def __init__(self, agent: Agent, learner: Learner) -> None:
        self.settings = cast(OfflineSettings, learner.settings)
        if agent.preprocessing.pictures:
            raise ValueError(
                f"{self.settings.env} shows pictures, which the offline algorithms do not stack. Give an encoder, "
                "or use an env and a dataset whose observations are vectors, or stacks with the channels first."
            )
        super().__init__(agent, learner)
        self._dataset = self._stored_form(self._read_dataset())
        self._require_allowed_actions()
        self._scale_rewards(self._dataset)
        self._count_observations(self._dataset)

    def advance(self) -> Report:
        rows = torch.randint(self._dataset.size[0], (self.settings.batch_size,))
        sample = {key: value.index_select(0, rows) for key, value in self._dataset.values.items()}
        learning_rate = self.learner._follow_schedule(self.frames)
        self.frames += 1
        return Report([self._learn_once(sample)[0]], {"learning_rate": [learning_rate]})

    def _diagnose(self) -> dict[str, float]:
        columns = self._dataset.values
        return self._mean_q(self._dataset.size[0], lambda rows: {key: columns[key][rows] for key in columns})

    def _stored_form(self, recorded: dict[Key, Tensor]) -> Batch:
        """Return the dataset as the other loops store their steps."""
        specs = self.agent.specs
        steps: dict[Key, Tensor] = {
            ("next", name): recorded["next", name] for name in ("reward", "done", "terminated")
        }
        steps["action"] = self.agent.actions.invert([recorded[key] for key in specs.actions])
        for group, values in ((), recorded), (("next",), next_entries(recorded, specs.observations)):
            raw = [values[key].to(spec.dtype) for key, spec in specs.observations.items()]
            observations, _ = self.agent.preprocessing(raw, [])
            steps |= {join(group, name): value for name, value in zip(self._names, observations, strict=True)}
        return Batch(steps, (len(steps["action"]),))

    def _read_dataset(self) -> dict[Key, Tensor]:
        """Return the dataset under the env's keys, once it is seen to fit the env."""
        name, specs = self.settings.dataset, self.agent.specs
        try:
            replay = MinariExperienceReplay(name, batch_size=1)
        except FileNotFoundError as error:
            raise ValueError(
                f"There is no local Minari dataset {name!r}. 'minari list local' shows yours, "
                "'rollick record' makes one, and 'minari download ID' fetches one."
            ) from error
        except UntrustedDatasetError as error:
            raise ValueError(
                f"The dataset {name!r} does not record its spaces, so reading it would run code that it names. "
                "Save it again with a current Minari, which records them."
            ) from error
        # Minari groups the entries of a Dict space, which an env has at the root. It also keeps a Tuple of
        # equal spaces apart, and gives a Box with no dimensions none. A mask may be in the info.
        recorded = Batch.of(replay[:]).values
        leaves = {path_of(key): value for key, value in recorded.items()}
        for group, group_specs in ("observation", specs.observations), ("action", specs.actions):
            for (key, spec), place in itertools.product(group_specs.items(), ((), ("next",))):
                starts = [join(place, key), join(place, group, key)]
                if key == MASK:
                    starts.append(join(place, "info", key))
                for start in map(path_of, starts):
                    parts = [
                        value
                        for path, value in leaves.items()
                        if path[: len(start)] == start and all(map(str.isdigit, path[len(start) :]))
                    ]
                    if parts and all(part.shape == parts[0].shape for part in parts):
                        whole = leaves[start] if start in leaves else torch.stack(parts, 1)
                        is_bare = (*whole.shape[1:], 1) == tuple(spec.shape) and whole.shape[-1:] != (1,)
                        recorded[join(place, key)] = whole.unsqueeze(-1) if is_bare else whole
        for key, spec in (specs.observations | specs.actions).items():
            shape = tuple(spec.shape)
            found = tuple(recorded[key].shape[1:]) if key in recorded else "nothing"
            if found != shape:
                raise ValueError(
                    f"The dataset {name} does not fit {self.settings.env}: for {key!r} the env has shape {shape}, "
                    f"and the dataset has {found}. Name the env that it was recorded in."
                )
            if (counts := options_per_entry(spec)) and not _are_indices(recorded[key], counts):
                raise ValueError(
                    f"The dataset {name} does not fit {self.settings.env}: for {key!r} it holds values that are not "
                    f"among the env's {max(counts)} options. Name the env that it was recorded in."
                )
        for key, declared in root_codec(replay.dataset.action_space, "action", True).specs.items():
            if key in specs.actions and _ranges_differ(declared, specs.actions[key]):
                warnings.warn(
                    f"The dataset {name} has {declared} for {key!r}, and {self.settings.env} has "
                    f"{specs.actions[key]}, so its actions may mean something else here. Name the env that it was "
                    "recorded in, with the same wrappers.",
                    stacklevel=1,
                )
        return recorded

    def _require_allowed_actions(self) -> None:
        """A forbidden action has no probability and no value, so any loss on it would be infinite."""
        if self.agent.mask_key is None:
            return
        actions, steps = self.agent.actions, self._dataset
        masks = self.agent._mask([steps[name] for name in self._names], actions).split(actions.options, -1)
        chosen = steps["action"].reshape(steps.size[0], -1).long()
        allowed = torch.cat([mask.gather(-1, chosen[:, [at]]) for at, mask in enumerate(masks)], -1).all(-1)
        if not allowed.all():
            raise ValueError(
                f"In {int((~allowed).sum()):,} steps of the dataset {self.settings.dataset}, the action is one that "
                "the step's mask forbids. Record it again, with each mask beside the observation that it belongs to."
            )


def _are_indices(values: Tensor, counts: list[int]) -> bool:
    values = values.reshape(len(values), -1).double()
    return bool(((values == values.floor()) & (values >= 0) & (values < torch.tensor(counts))).all())


def _ranges_differ(first: TensorSpec, second: TensorSpec) -> bool:
    if isinstance(first, Bounded) and isinstance(second, Bounded):
        ends = (first.low, second.low), (first.high, second.high)
        return not all(torch.allclose(one.double(), other.double()) for one, other in ends)
    counts = options_per_entry(first), options_per_entry(second)
    return None not in counts and counts[0] != counts[1]
