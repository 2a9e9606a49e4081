"""Train, resume, evaluate and ship an agent: what the ``rollick`` command does, and the parts to extend it with."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollick._core.batch import Batch
    from rollick.training.agent.actions import Actions
    from rollick.training.agent.heads import (
        CategoricalHead,
        DeterministicHead,
        GaussianHead,
        Head,
        QValueHead,
        SquashedGaussianHead,
        StochasticHead,
    )
    from rollick.training.agent.networks import make_mlp
    from rollick.training.agent.policy import Agent
    from rollick.training.algorithms.base import Algorithm
    from rollick.training.callbacks import Callback, Status
    from rollick.training.commands import resume, train
    from rollick.training.experiments.comparison import Comparison, GroupResult, compare
    from rollick.training.experiments.seeds import evaluate_seeds, resume_seeds, train_seeds
    from rollick.training.experiments.study import Trial
    from rollick.training.experiments.sweep_report import Finalist, Sweep
    from rollick.training.experiments.sweeps import sweep
    from rollick.training.loops.learner import Learner, Stage
    from rollick.training.loops.off_policy import OffPolicyLoop
    from rollick.training.loops.offline import OfflineLoop
    from rollick.training.loops.on_policy import OnPolicyLoop
    from rollick.training.results.evaluation import evaluate
    from rollick.training.results.exporting import export
    from rollick.training.results.loading import load
    from rollick.training.results.plots import plot, plot_figure
    from rollick.training.results.recording import record
    from rollick.training.runs.folder import Run
    from rollick.training.runs.groups import RunGroup
    from rollick.training.settings.families import (
        OfflineSettings,
        OffPolicySettings,
        OnPolicySettings,
        SoftActorSettings,
        SoftTargetSettings,
    )
    from rollick.training.settings.fields import inherited, setting

__all__ = [
    "Actions", "Agent", "Algorithm", "Batch", "Callback", "CategoricalHead", "Comparison", "DeterministicHead",
    "Finalist", "GaussianHead", "GroupResult", "Head", "Learner", "OffPolicyLoop", "OffPolicySettings",
    "OfflineLoop", "OfflineSettings", "OnPolicyLoop", "OnPolicySettings", "QValueHead", "Run", "RunGroup",
    "SoftActorSettings", "SoftTargetSettings", "SquashedGaussianHead", "Stage", "Status", "StochasticHead",
    "Sweep", "Trial",
    "compare", "evaluate", "evaluate_seeds", "export", "inherited", "load", "make_mlp", "plot", "plot_figure",
    "record", "resume", "resume_seeds", "setting", "sweep", "train", "train_seeds",
]  # fmt: skip

_HOMES = {
    "rollick._core.batch": "Batch",
    ".agent.actions": "Actions",
    ".agent.heads": "CategoricalHead DeterministicHead GaussianHead Head QValueHead SquashedGaussianHead "
    "StochasticHead",
    ".agent.networks": "make_mlp",
    ".agent.policy": "Agent",
    ".algorithms.base": "Algorithm",
    ".callbacks": "Callback Status",
    ".commands": "resume train",
    ".experiments.comparison": "Comparison GroupResult compare",
    ".experiments.seeds": "evaluate_seeds resume_seeds train_seeds",
    ".experiments.study": "Trial",
    ".experiments.sweep_report": "Finalist Sweep",
    ".experiments.sweeps": "sweep",
    ".loops.learner": "Learner Stage",
    ".loops.off_policy": "OffPolicyLoop",
    ".loops.offline": "OfflineLoop",
    ".loops.on_policy": "OnPolicyLoop",
    ".results.evaluation": "evaluate",
    ".results.exporting": "export",
    ".results.loading": "load",
    ".results.plots": "plot plot_figure",
    ".results.recording": "record",
    ".runs.folder": "Run",
    ".runs.groups": "RunGroup",
    ".settings.families": "OffPolicySettings OfflineSettings OnPolicySettings SoftActorSettings SoftTargetSettings",
    ".settings.fields": "inherited setting",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that the command line can read settings without importing torch.
    for module, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(module, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
