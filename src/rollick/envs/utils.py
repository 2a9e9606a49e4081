"""Functions for working with envs and their steps."""

from rollick._core.exploration import ExplorationType, exploration_type, set_exploration_type
from rollick.data.specs.composite import make_composite_from_td
from rollick.envs._step_mdp import step_mdp
from rollick.envs.checking import check_env_specs
from rollick.envs.libs._groups import MarlGroupMapType, check_marl_grouping

__all__ = [
    "ExplorationType",
    "MarlGroupMapType",
    "check_env_specs",
    "check_marl_grouping",
    "exploration_type",
    "make_composite_from_td",
    "set_exploration_type",
    "step_mdp",
]
