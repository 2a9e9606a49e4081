"""Everything public says what it is, what each argument means, and what it returns."""

import dataclasses
import doctest
import enum
import importlib
import inspect
import re

import pytest

from tests.public_api import PACKAGES, is_internal, is_ours

# With this few arguments, a sentence that names each one will do in place of a list.
FEW_ARGUMENTS = 2
WITH_AN_EXAMPLE = """
    capture train resume evaluate load compare Callback
    EnvBase GymEnv SerialEnv ParallelEnv TransformedEnv Transform check_env_specs step_mdp Collector
    Bounded Composite ReplayBuffer TensorDictReplayBuffer TensorDictPrioritizedReplayBuffer SliceSampler
    MLP ProbabilisticActor QValueActor ValueOperator TanhNormal
    ClipPPOLoss DQNLoss SACLoss TD3Loss GAE SoftUpdate
"""


def public_objects():
    modules = [importlib.import_module(package) for package in PACKAGES.split()]
    values = [getattr(module, name) for module in modules for name in module.__all__]
    return list(dict.fromkeys(value for value in values if is_ours(value) and callable(value)))


def listed(text):
    """Return the names under ``Args:``, or under ``Attributes:`` for a record."""
    sections = re.findall(r"^(?:Args|Attributes):\n((?:(?: {4}.*)?\n)*)", text + "\n", re.M)
    return set(re.findall(r"^ {4}\*{0,2}(\w+): +\S", "".join(sections), re.M))


def gaps_in_arguments(function, text, known=()):
    names = [name for name in inspect.signature(function).parameters if name not in ("self", "cls")]
    explained = listed(text) | set(known)
    if len(names) <= FEW_ARGUMENTS:
        explained |= set(re.findall(r"``\*{0,2}(\w+)\b[^`]*``", text))
    if missing := [name for name in names if name not in explained and not name.startswith("_")]:
        yield f"does not explain {', '.join(missing)}"
    takes_any = any(each.kind is each.VAR_KEYWORD for each in inspect.signature(function).parameters.values())
    if "Attributes:" not in text and not takes_any and (stale := listed(text) - set(names)):
        yield f"has no argument {', '.join(sorted(stale))}"


def gaps_in_function(function, text):
    if not text:
        yield "has no docstring"
        return
    yield from gaps_in_arguments(function, text)
    result = inspect.signature(function).return_annotation
    gives_something = str(result) not in ("None", "NoReturn", "typing.NoReturn")
    if gives_something and not re.search(r"\b(returns?|yields?)\b", text, re.I):
        yield "does not say what it returns"


def inherited_text(kind, name):
    """Return the nearest docstring of a member, since an override may leave its base's to stand."""
    members = (getattr(base, name) for base in kind.__mro__ if name in vars(base) and is_ours(base))
    return next((inspect.cleandoc(member.__doc__) for member in members if member.__doc__), "")


def gaps_in_class(kind):
    if not vars(kind).get("__doc__"):
        yield kind, "", "has no docstring"
    if issubclass(kind, enum.Enum):
        return
    owner = next(base for base in kind.__mro__ if "__init__" in vars(base))
    if is_ours(owner):
        # A class that adds no constructor may leave the arguments to the class that has it.
        text = "\n\n".join(inspect.cleandoc(each.__doc__ or "") for each in dict.fromkeys([kind, owner]))
        fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
        settings = [field.name for field in fields if field.metadata]  # each is declared with its help
        yield from ((kind, "", gap) for gap in gaps_in_arguments(kind.__init__, text, settings))
    for name in dir(kind):
        owner = next((base for base in kind.__mro__ if name in vars(base)), None)
        if name.startswith("_") or not is_ours(owner) or is_internal(kind, name):
            continue
        member = getattr(kind, name)
        if inspect.isfunction(member) or inspect.ismethod(member):
            yield from (
                (owner, f".{name}", gap) for gap in gaps_in_function(member, inherited_text(kind, name))
            )
        elif isinstance(member, property) and not inherited_text(kind, name):
            yield owner, f".{name}", "has no docstring"


def gaps(value):
    if isinstance(value, type):
        found = gaps_in_class(value)
    else:
        found = ((value, "", gap) for gap in gaps_in_function(value, inspect.getdoc(value)))
    return {f"{owner.__module__}.{owner.__name__}{member} {gap}" for owner, member, gap in found}


def test_nothing_public_is_undocumented():
    found = sorted(set().union(*map(gaps, public_objects())))
    assert not found, "\n".join(found)


def test_each_kind_of_gap_is_found():
    def scale(values, factor, shift) -> float:
        """Scale them.

        Args:
            values: The numbers.
            offset: What is added.
        """

    assert list(gaps_in_function(scale, inspect.getdoc(scale))) == [
        "does not explain factor, shift",
        "has no argument offset",
        "does not say what it returns",
    ]


def has_example(value):
    return ">>>" in (value.__doc__ or "")


def test_the_main_names_have_an_example():
    assert set(WITH_AN_EXAMPLE.split()) <= {value.__name__ for value in filter(has_example, public_objects())}


@pytest.mark.parametrize(
    "value", list(filter(has_example, public_objects())), ids=lambda value: value.__name__
)
def test_an_example_gives_what_it_shows(value, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(
        value.__doc__, {"__name__": "__main__"}, value.__name__, None, 0
    )
    assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example).failed


if __name__ == "__main__":
    print(*sorted(set().union(*map(gaps, public_objects()))), sep="\n")
