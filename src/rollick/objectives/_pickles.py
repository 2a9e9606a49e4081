"""The modules that a loss, an updater or an optimiser names if release 0.1 pickled it, as ``torch.save`` does."""

import importlib
import sys

_MOVED = {
    "objectives._a2c": "objectives.on_policy.a2c",
    "objectives._adam": "objectives.adam",
    "objectives._bounds": "objectives.off_policy.bounds",
    "objectives._cql": "objectives.off_policy.cql",
    "objectives._ddpg": "objectives.off_policy.ddpg",
    "objectives._dqn": "objectives.off_policy.dqn",
    "objectives._iql": "objectives.off_policy.iql",
    "objectives._loss": "objectives.loss",
    "objectives._network": "objectives._networks.network",
    "objectives._off_policy": "objectives.off_policy.base",
    "objectives._on_policy": "objectives.on_policy.base",
    "objectives._ppo": "objectives.on_policy.ppo",
    "objectives._redq": "objectives.off_policy.redq",
    "objectives._sac": "objectives.off_policy.sac",
    "objectives._td3": "objectives.off_policy.td3",
    "objectives._updates": "objectives.targets",
    "objectives._weights": "objectives._networks.weights",
    "modules.actor_plan": "modules._plans.actor",
    "_core.plans": "objectives._pickles",
}


def plan_of(module: object) -> None:
    """Stand in for the plan of a critic that shares its actor's trunk. A loaded loss plans afresh."""


class Plan:
    """Stands in for the class that cut the shared trunk off that plan."""

    def after(self, earlier: object) -> None:
        """Leave the planning to the loss."""


def alias_moved_modules() -> None:
    """Let pickle find each module under its old name too."""
    for old, new in _MOVED.items():
        sys.modules[f"rollick.{old}"] = importlib.import_module(f"rollick.{new}")
