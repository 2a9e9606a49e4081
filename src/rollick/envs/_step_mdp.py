"""From one step to the input of the next, on TensorDicts."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase, is_tensor_collection
from tensordict.utils import is_non_tensor
from torch import Tensor

from rollick._core.compat.tensordict import entries, wrap_like
from rollick._core.keys import Key, key_list, path_of

KeyTree = dict[str, Any]
"""Keys by their first name: True for a whole entry, or the tree of keys below it."""

_NONE: KeyTree = {}


def step_mdp(
    tensordict: TensorDictBase,
    next_tensordict: TensorDictBase | None = None,
    keep_other: bool = True,
    exclude_reward: bool = True,
    exclude_done: bool = False,
    exclude_action: bool = True,
    reward_keys: Key | Sequence[Key] = "reward",
    done_keys: Key | Sequence[Key] = "done",
    action_keys: Key | Sequence[Key] = "action",
) -> TensorDictBase:
    """Return the input of the next step: a new TensorDict with the entries under ``"next"`` at its root.

    The tensors are shared, and not copied. Nothing is reset, even if the step ended an episode.

    Args:
        tensordict: A step, as ``env.step`` returns it.
        next_tensordict: A TensorDict to write the result into, and return, in place of a new one.
        keep_other: Whether to keep the entries at the root that ``"next"`` has no new value for.
        exclude_reward: Whether to leave out ``reward_keys``.
        exclude_done: Whether to leave out ``done_keys``.
        exclude_action: Whether to leave out ``action_keys``.
        reward_keys: The key of the reward, or a list of such keys.
        done_keys: The key of the done flag, or a list. To leave out ``terminated`` and ``truncated``, name them
            too.
        action_keys: The key of the action, or a list of such keys.

    Example:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from rollick.envs import step_mdp
        >>> step = TensorDict(observation=torch.tensor([0.0]), action=torch.tensor([1.0]))
        >>> step["next"] = TensorDict(observation=torch.tensor([5.0]), reward=torch.tensor([1.0]))
        >>> step_mdp(step).to_dict()
        {'observation': tensor([5.])}
    """
    excluded, kept = _routing(
        exclude_reward and (tuple(reward_keys) if type(reward_keys) is list else (..., reward_keys)),
        exclude_done and (tuple(done_keys) if type(done_keys) is list else (..., done_keys)),
        exclude_action,
        tuple(action_keys) if type(action_keys) is list else (..., action_keys),
    )
    root = entries(tensordict) if type(tensordict) is TensorDict else tensordict
    after = root.get("next", None)
    if after is None:
        raise KeyError(
            f"step_mdp needs a 'next' key, and got only {list(tensordict.keys())}. Give it what env.step returned."
        )
    if root is not tensordict and type(after) is TensorDict:  # the usual case, in one call fewer
        result = wrap_like(_merged(root, entries(after), excluded, None if keep_other else kept), tensordict)
    else:
        result = _merged_groups(tensordict, after, excluded, None if keep_other else kept, tensordict)
    return result if next_tensordict is None else next_tensordict.update(result)


def _merged_groups(
    before: TensorDictBase | None,
    after: TensorDictBase | None,
    excluded: KeyTree,
    kept: KeyTree | None,
    model: TensorDictBase,
) -> TensorDictBase:
    """Return `_merged` of two groups, either of which may be missing, with the batch size of ``model``."""
    stack: Any = after if type(after) is LazyStackedTensorDict else before
    if type(stack) is not LazyStackedTensorDict:
        old, new = _NONE if before is None else entries(before), _NONE if after is None else entries(after)
        return wrap_like(_merged(old, new, excluded, kept), model)
    # The rows of a lazy stack may differ in their keys and shapes, so each is merged by itself.
    dim, count = stack.stack_dim, len(stack.tensordicts)
    sides = ([None] * count if side is None else side.unbind(dim) for side in (before, after, model))
    rows = [_merged_groups(old, new, excluded, kept, row) for old, new, row in zip(*sides, strict=True)]
    return LazyStackedTensorDict(*rows, stack_dim=dim, stack_dim_name=stack.names[dim])


def _merged(
    before: Mapping[str, Any], after: Mapping[str, Any], excluded: KeyTree, kept: KeyTree | None
) -> dict:
    """Lay ``after`` over the ``kept`` part of ``before`` (None keeps all), without ``excluded``."""
    if kept is not None:
        whole, before = before, {}
        for name in kept:
            if name in whole:
                before[name] = whole[name]
    merged = {**before, **after}
    for name, below in excluded.items():
        if below is True and name in merged:
            del merged[name]
    for value in merged.values():
        if type(value) is not Tensor:
            break
    else:
        return merged
    for name, group in list(merged.items()):
        if type(group) is not TensorDict and (type(group) is Tensor or not _is_group(group)):
            continue
        earlier, excluded_below = before.get(name), excluded.get(name, _NONE)
        kept_below = None if kept is None else kept.get(name)
        kept_below = None if kept_below is True else kept_below
        if type(group) is TensorDict and (earlier is None or type(earlier) is TensorDict):  # the usual case
            old, new = (
                _NONE if earlier is None else entries(earlier),
                entries(group) if name in after else _NONE,
            )
            if inner := _merged(old, new, excluded_below, kept_below):
                merged[name] = wrap_like(inner, group)
            else:
                del merged[name]
            continue
        sides = earlier if _is_group(earlier) else None, group if name in after else None
        merged[name] = joined = _merged_groups(*sides, excluded_below, kept_below, group)
        if type(joined) is TensorDict and not entries(joined):
            del merged[name]
    return merged


def _is_group(value: Any) -> bool:
    return isinstance(value, TensorDictBase) and is_tensor_collection(value) and not is_non_tensor(value)


@functools.lru_cache(maxsize=256)
def _routing(rewards: Any, dones: Any, exclude_action: bool, actions: Any) -> tuple[KeyTree, KeyTree]:
    def listed(keys: Any) -> list[Key]:
        given = keys and (keys[1] if keys[0] is ... else list(keys))  # ... marks what was not a list
        return key_list(given) if given else []

    excluded = ["next", *listed(rewards), *listed(dones), *(listed(actions) if exclude_action else ())]
    return _tree(excluded), _tree([] if exclude_action else listed(actions))


def _tree(keys: Sequence[Key]) -> KeyTree:
    paths = [path_of(key) for key in keys]
    return {
        path[0]: True if path[:1] in paths else _tree([other[1:] for other in paths if other[0] == path[0]])
        for path in paths
    }
