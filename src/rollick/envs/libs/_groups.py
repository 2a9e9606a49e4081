"""How the agents of a game are sorted into groups."""

import enum
from collections.abc import Mapping, Sequence
from typing import Any


class MarlGroupMapType(enum.Enum):
    """Two usual ways to group agents, for an adapter's ``group_map``."""

    ALL_IN_ONE_GROUP = 1
    """One group, ``"agents"``, whose members must have the same spaces."""
    ONE_GROUP_PER_AGENT = 2
    """Each agent is alone in a group of its own name."""

    def get_group_map(self, agent_names: Sequence[str]) -> dict[str, list[str]]:
        """Return a dict from each group's name to its members, for the agents in ``agent_names``."""
        if self is MarlGroupMapType.ALL_IN_ONE_GROUP:
            return {"agents": list(agent_names)}
        return {str(name): [name] for name in agent_names}


GroupMap = MarlGroupMapType | Mapping[str, Sequence[str]]


def check_marl_grouping(group_map: Mapping[str, Sequence[str]], agent_names: Sequence[Any]) -> None:
    """Raise unless ``group_map`` puts each of ``agent_names`` in exactly one group, and has no empty group."""
    if not isinstance(group_map, Mapping):
        raise TypeError(
            f"group_map is a dict from each group's name to a list of its agents, not {group_map!r}."
        )
    listed = sorted(str(agent) for members in group_map.values() for agent in members)
    if not all(group_map.values()) or listed != sorted(map(str, agent_names)):
        raise ValueError(
            f"group_map must list each of {list(agent_names)} once, with no empty group, and is {dict(group_map)}."
        )


def checked_groups(given: GroupMap, agents: Sequence[Any]) -> dict[str, list[str]]:
    """Return the agents of each group, from what the user gave."""
    groups = given.get_group_map(agents) if isinstance(given, MarlGroupMapType) else given
    check_marl_grouping(groups, agents)
    return {name: list(members) for name, members in groups.items()}
