"""What every batch of separate envs needs: their factories, and their specs and frames as one."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rollick._core import arrays
from rollick._core.arrays import Array
from rollick._core.checks import whole_number
from rollick._core.errors import SpecError
from rollick._core.keys import Key
from rollick._core.layout import Frame, Layout
from rollick.data.specs import Bounded, Composite, NonTensor, TensorSpec
from rollick.data.specs.discrete import Maskable
from rollick.envs._engine.spec_set import SPEC_NAMES, SpecSet
from rollick.envs.base import EnvBase

Factory = Callable[..., EnvBase]
Factories = Factory | Sequence[Factory]
FactoryKwargs = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None
Snapshot = dict[str, Any]
"""What an env's ``_state_dict`` returns."""


def factories_of(
    count: int, factories: Factories, kwargs: FactoryKwargs
) -> list[tuple[Factory, dict[str, Any]]]:
    """Return a factory and its keywords for each of ``count`` envs, from one of each or a list."""
    count = whole_number("The number of envs", count)
    each = (
        list(factories)
        if isinstance(factories, Sequence) and not isinstance(factories, str)
        else [factories] * count
    )
    keywords = list(kwargs) if isinstance(kwargs, Sequence) else [kwargs or {}] * count
    for name, given in (("create_env_fn", each), ("create_env_kwargs", keywords)):
        if len(given) != count:
            raise RuntimeError(
                f"{name} has {len(given)} entries for {count} envs. Give one, or one for each."
            )
    for factory in each:
        if isinstance(factory, EnvBase) or not callable(factory):
            raise TypeError(
                f"create_env_fn is a function that makes an env, not a {type(factory).__name__}. "
                "Give, for example, lambda: GymEnv('CartPole-v1')."
            )
    return [(factory, dict(given)) for factory, given in zip(each, keywords, strict=True)]


def made_by(factory: Factory, kwargs: Mapping[str, Any]) -> EnvBase:
    """Call ``factory`` and check that it gave an env."""
    env = factory(**kwargs)
    if not isinstance(env, EnvBase):
        raise TypeError(
            f"create_env_fn returned a {type(env).__name__}. Wrap it in an adapter, such as GymWrapper."
        )
    return env


def refuse_own_statistics(env: EnvBase) -> None:
    """Raise if ``env``, which is one of several, would learn running statistics by itself."""
    for module in env.modules():
        if getattr(module, "_keeps_statistics", False):
            raise ValueError(
                f"Each env would have a {type(module).__name__} with statistics of its own. Put one outside them "
                "all, as in TransformedEnv(ParallelEnv(n, make_env), VecNorm()), or freeze it. "
                "A collector's workers share one if it is given the env itself, and not a function that makes one."
            )


def saved_rows(state: list[Snapshot] | dict[str, Any], count: int) -> tuple[list[Snapshot], bool]:
    """Return each env's snapshot from the state of a `SerialEnv` or a `ParallelEnv`, and whether none was lost."""
    if isinstance(state, list):
        rows, is_whole = state, True
    else:
        rows, is_whole = (
            [row for worker in state["workers"] for row in worker["env"]["state"]],
            state["is_whole"],
        )
    if len(rows) != count:
        raise ValueError(f"The state is of {len(rows)} envs, and this batch has {count}.")
    return rows, is_whole


def note_row(error: Exception, row: int) -> None:
    """Say on ``error`` which env raised it."""
    error.add_note(f"Raised by env {row} of the batch.")


def rows_to_reset(request: Frame | None, layout: Layout) -> list[int]:
    """Return the places, along the batch's first dimension, of the envs that a reset concerns."""
    marked, count = layout.rows_to_reset(request), layout.batch_size[0]
    if marked is None:
        return list(range(count))
    return list(itertools.compress(range(count), arrays.leading(marked, (count,)).tolist()))


def join_rows(frames: Sequence[Frame], join: Callable[[Key, list[Array]], Array]) -> Frame:
    """Return the frames of a batch's parts as one. ``join`` makes one array of a key's values."""
    joined = {}
    try:
        for key in frames[0]:
            joined[key] = join(key, [frame[key] for frame in frames])
        if max(map(len, frames)) == len(joined):
            return joined
    except KeyError:
        pass
    except (ValueError, RuntimeError) as error:
        raise SpecError(f"key {key!r} has different shapes in the envs of a batch. Give it one.") from error
    uneven = {key for frame in frames for key in frame.keys() ^ frames[0].keys()}
    raise SpecError(f"Only some envs of a batch gave the keys {sorted(uneven, key=str)}. Have all give them.")


def spread_rows(frame: Frame, rows: Sequence[int], count: int) -> Frame:
    """Return a frame of ``count`` rows, with ``frame``'s at ``rows``.

    The others repeat its first. That will do after a partial reset, since the top layer restores them.
    """
    if len(rows) == count:
        return frame
    sources = np.zeros(count, np.intp)
    for source, row in enumerate(rows):
        sources[row] = source
    return {
        key: value.take(sources, 0) if type(value) is np.ndarray else value[sources]
        for key, value in frame.items()
    }


def stacked_specs(rows: Sequence[SpecSet]) -> SpecSet:
    """Return the specs of a batch. Its rows may differ in their bounds, and in nothing else."""
    first = rows[0]
    for index, row in enumerate(rows):
        if (row.has_placeholders, row.action_masks) != (first.has_placeholders, first.action_masks):
            raise SpecError(
                f"Envs 0 and {index} differ in auto_reset or ActionMask. Make all rows of a batch alike."
            )
    stacked = first.map(lambda spec: spec.expand(len(rows), *spec.shape))
    for name in SPEC_NAMES:
        specs: list[Composite] = [getattr(row, name) for row in rows]
        for key in dict.fromkeys(
            key for spec in specs for key in spec.keys(include_nested=True, leaves_only=True)
        ):
            leaves = [spec.get(key) for spec in specs]
            _check_alike(leaves, key, name)
            if isinstance(leaves[0], Bounded):
                low, high = (torch.stack([getattr(leaf, end) for leaf in leaves]) for end in ("low", "high"))
                getattr(stacked, name)[key] = Bounded(low, high, low.shape, low.device, low.dtype)
            elif isinstance(leaves[0], Maskable):
                getattr(stacked, name)[key].update_mask(None)
    return stacked


def _check_alike(leaves: Sequence[TensorSpec | None], key: Key, name: str) -> None:
    def outline(spec: Any) -> Any:
        if spec is None or isinstance(spec, NonTensor):
            return type(spec)
        counts = torch.as_tensor(spec.nvec).tolist() if hasattr(spec, "nvec") else getattr(spec, "n", None)
        return type(spec), spec.shape, spec.dtype, counts

    for index, leaf in enumerate(leaves):
        if outline(leaf) != outline(leaves[0]):
            raise SpecError(
                f"key {key!r} of {name}_spec is {leaves[0] or 'missing'} in env 0 and {leaf or 'missing'} in "
                f"env {index}. Give all rows of a batch the same keys, shapes and dtypes."
            )
