"""A table of rules, by the operator's name."""

from collections.abc import Callable
from typing import Any

Rule = Callable[..., Any]


class Arguments(dict[str, Any]):
    """An operation's arguments, as attributes. One that this overload lacks is None."""

    name: str

    def __getattr__(self, name: str) -> Any:
        return self.get(name)


class Rules(dict[str, Rule]):
    def of(self, *names: str) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            self.update(dict.fromkeys(names, rule))
            return rule

        return register
