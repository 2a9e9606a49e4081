"""Any setting, however it is typed or saved, has the clean one's value, or is refused by name."""

import json
import math
import random

import pytest

from rollick.cli.arguments import parse
from rollick.training.algorithms import ALGORITHMS, settings_class
from rollick.training.envs.making import make_env
from rollick.training.runs.config import given_settings, make_settings
from rollick.training.settings.fields import declared_settings

TEXTS = ["007", "1e3", "true", "a, b", "La\N{NO-BREAK SPACE}Paz", "x # y", "it's", "λ=1", "C:\\runs", "1.000"]


def drawn(kind, rule, draws):
    """Return a value that a setting takes, and ways to type it."""
    low, high = rule.at_least or rule.above or 0, 10**6 if rule.at_most in (None, math.inf) else rule.at_most
    if rule.choices:
        value = draws.choice(rule.choices)
        return value, [value, value.upper(), f" {value.title()} "]
    if kind is bool:
        value = draws.random() < 0.5
        return value, ["True", "yes", "ON", "1"] if value else ["FALSE", "No", "off", "0"]
    if kind is int:
        value = draws.randint(low, min(high, 10**6))
        return value, [f"{value}", f"{value:_}", f"{value:.7e}", f"{value / 1000:.4f}k", f" +{value} "]
    if kind is float:
        value = draws.uniform(-high if rule.at_most == math.inf else low, high)
        return value, [repr(value), f"{value:.17E}", repr(value).replace("-", "\N{MINUS SIGN}")]
    if kind == tuple[int, ...]:
        value = tuple(draws.randint(17, 999) for _ in range(draws.randint(1, 3)))
        return value, [str(value), str(list(value)), *(gap.join(map(str, value)) for gap in " ,")]
    if kind is str:
        value = draws.choice(TEXTS)
        return value, [value]
    return None, []


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_setting_as_a_flag_and_in_a_file(algorithm, tmp_path):
    draws, clean, flags, lines = random.Random(algorithm), {}, [], []
    for name, (kind, rule) in declared_settings(settings_class(algorithm)).items():
        value, spellings = drawn(kind, rule, draws)
        if name == "algorithm" or not spellings:
            continue
        clean[name], key, typed = value, name.replace("_", draws.choice("_-")), draws.choice(spellings)
        flags += draws.choice([[f"--{key}={typed}"], [f"--{key}", typed]])
        equals = draws.choice(["=", " = ", "\t=\N{NO-BREAK SPACE}"])
        written = json.dumps(draws.choice([value, *spellings]), ensure_ascii=False)
        lines.append(draws.choice([key, key.upper()]) + equals + written + draws.choice(["", " # it's so"]))
    clean |= {"algorithm": algorithm, "env": "any"}
    assert given_settings(algorithm, "any", parse(["train", algorithm, "any", *flags]).settings) == clean
    for encoding, ending in ("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"):
        (tmp_path / "config.toml").write_bytes(ending.join(lines).encode(encoding))
        assert given_settings(algorithm, "any", {}, tmp_path / "config.toml") == clean


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_number_that_is_unclear_or_past_its_limit_is_refused_by_name(algorithm):
    draws = random.Random(algorithm)
    for name, (kind, rule) in declared_settings(settings_class(algorithm)).items():
        if kind not in (int, float):
            continue
        faulty = [f"{draws.randint(0, 9)},{draws.randint(100, 999)}", "nan", "", "1 000", "5%", "1e999"]
        faulty += [f"{draws.randint(1, 999)}.000"] * (kind is int)
        faulty += [rule.at_most + draws.randint(1, 99)] if rule.at_most not in (None, math.inf) else []
        faulty += [rule.at_least - draws.randint(1, 99)] if rule.at_least is not None else []
        for value in faulty[: -1 if rule.at_most == math.inf else None]:
            with pytest.raises(ValueError, match=f"^{name} must be"):
                given_settings(algorithm, "any", {name: value})


def test_a_negative_number_with_an_exponent_is_no_flag():
    assert parse(["resume", "run", "--stop-at-return", "-1e3"]).settings == {"stop_at_return": "-1e3"}


def keywords(*words):
    return make_settings(
        "ppo", "any", parse(["train", "ppo", "any", "--env-kwargs", *words]).settings
    ).env_kwargs


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        *{
            "False": False,
            "3": 3,
            "\N{MINUS SIGN}1e3": -1000.0,
            "(3, 1)": [3, 1],
            "{a=1, b=2}": {"a": 1, "b": 2},
        }.items(),
        *((text, text) for text in ("8x8", "2024-01-31", "1.2.3", "..", "La Paz", "")),
        *((json.dumps(text), text) for text in TEXTS),
    ],
)
def test_a_keyword_arrives_as_it_was_meant(typed, value):
    assert repr(keywords(f"x={typed}")) == repr({"x": value})


@pytest.mark.parametrize(
    "typed", ["False,y=8x8", "False y=1", "False,", "no", "null", "9,81", "007", "(84,84"]
)
def test_a_keyword_that_would_arrive_as_something_else_is_refused(typed):
    with pytest.raises(ValueError, match=r"^env_kwargs"):
        keywords(f"x={typed}")


def test_a_wrapper_that_asks_for_a_tuple_gets_one():
    settings = make_settings(
        "ppo", "Pendulum-v1", {"wrappers": "gymnasium.wrappers:ReshapeObservation shape=(3,1)"}
    )
    with make_env(settings) as env:
        assert env.reset()["observation"].shape == (3, 1)
