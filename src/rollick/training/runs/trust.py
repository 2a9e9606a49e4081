"""A run folder is data. What it names is executed or connected to only if the user has said so."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from rollick.training.settings.references import imports_code, is_unnamed

NEEDED_TO_PLAY = ("env", "encoder", "wrappers", "env_kwargs")
"""The settings, besides the algorithm, whose code runs when an agent acts in its env."""

_HOW = "If you trust it, add --trust (in Python, trust=True)."


def require_trust(values: Mapping[str, Any], trust: bool) -> None:
    """Refuse saved settings, given by name, that would import a module."""
    for setting, name in code_in(values):
        if not trust:
            raise PermissionError(
                f"This run's {setting}, {name!r}, imports a module, which executes that module's code. {_HOW}"
            )


def require_trust_to_connect(values: Mapping[str, Any], given: Collection[str], trust: bool) -> None:
    """Refuse saved settings that would contact another machine, but for those that the user has ``given`` again."""
    for setting, risk in _connections_in(values):
        if not trust and setting not in given:
            raise PermissionError(risk)


def needs_trust(values: Mapping[str, Any]) -> bool:
    """Tell whether a run with these saved settings resumes only on trust."""
    return any(code_in(values)) or any(_connections_in(values))


def code_in(values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each setting that names code to import, with the name."""
    for setting in ("algorithm", *NEEDED_TO_PLAY):
        # Some registered envs take the id of another, and import what that names.
        for text in _texts(values.get(setting)):
            if imports_code(text) and not is_unnamed(text):
                yield setting, text


def _connections_in(values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if address := values.get("ray_address"):
        yield (
            "ray_address",
            (
                f"This run joins the Ray cluster at {address!r}, which could then run code here. If you trust it, "
                "add --trust (in Python, trust=True); or give another --ray-address."
            ),
        )
    if (tracker := values.get("track", "none")) != "none":
        yield (
            "track",
            (
                f"This run is tracked, so going on would send it to your {tracker}. To do that, add --track {tracker} "
                "or --trust (in Python, track= or trust=True). To go on without, add --track none."
            ),
        )


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
