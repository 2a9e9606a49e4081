import dataclasses
import re
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollick.training.algorithms import ALGORITHMS, presets_of, settings_class
from rollick.training.runs.config import config_text, make_settings, saved_settings

CLEAN = "total_frames = 100000\nlearning_rate = 0.5\nhidden_sizes = [4, 5]\nsave_buffer = false\n"


def from_file(tmp_path, content, algorithm="ppo", **overrides):
    path = tmp_path / "config.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return make_settings(algorithm, "CartPole-v1", overrides, path)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("_", "-"),
        CLEAN.replace(" ", "\N{NO-BREAK SPACE}"),
        CLEAN + 'activation = "Tanh"',
        CLEAN.replace("100000", "1e5"),
        CLEAN + "reward_scale = 1.000",
        CLEAN.replace("100000", "100_000"),
        CLEAN.replace("100000", '"1e5"'),
        CLEAN.replace("100000", '"100k"'),
        CLEAN.replace("100000", '"0.1M"'),
        CLEAN.replace("[4, 5]", '"4, 5"'),
        CLEAN.replace("false", '"False"'),
    ],
)
def test_a_config_as_people_write_it_equals_the_clean_one(tmp_path, content):
    clean = from_file(tmp_path, CLEAN)
    assert (clean.total_frames, clean.learning_rate, clean.hidden_sizes) == (100_000, 0.5, (4, 5))
    assert config_text(from_file(tmp_path, content)) == config_text(clean)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("learning_rat = 1", "no setting 'learning_rat'. Did you mean 'learning_rate'?"),
        ("gamma = 1.5", "gamma must be between 0 and 1, not 1.5"),
        ("learning_rate = 0", "learning_rate must be above 0"),
        ("learning_rate = nan", "learning_rate must be a finite number"),
        ("hidden_sizes = [8, 0]", "hidden_sizes must be between 1 and 65536, not 0"),
        ('hidden_sizes = "1,024"', "no thousands separator"),
        ("lr = 0.1", "Did you mean 'learning_rate'?"),
        ("total_frames = 1.5", "total_frames must be a whole number"),
        ("total_frames = true", "total_frames must be a whole number"),
        ("total_frames = 100.000", "total_frames must be a whole number"),
        ('hidden_sizes = "8,192"', "no thousands separator"),
        ('total_frames = "100.000"', "total_frames must be a whole number"),
        ('total_frames = "1e999999999"', "total_frames must be a whole number"),
        ("total_frames = \"__import__('os').getpid()\"", "total_frames must be a whole number"),
        ('activation = "tahn"', "Did you mean 'tanh'?"),
        ("device = 0", "device must be text"),
        ("total_frames = 1\ntotal-frames = 2", "total_frames is given twice"),
        ("[ppo]\nseed = 1", "Settings go at the top level"),
        ('tau = 0.1\nalgorithm = "sac"', "the algorithm is 'sac', not 'ppo'"),
        ("seed = 1\nseed: 1", "line 2"),
        pytest.param("seed = " + "[" * 10_000, "not valid TOML", id="deep"),
        ("format_version = 3", "format version 3, which is newer"),
        (b"seed = 1\n# caf\xe9", "not UTF-8 text, at line 2"),
        pytest.param("#" * 1_000_001, "larger than 1 MB", id="huge"),
    ],
)
def test_a_faulty_config_is_refused_by_name_and_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=re.escape(message)) as raised:
        from_file(tmp_path, content)
    assert "config.toml" in str(raised.value)


def test_a_no_break_space_inside_a_string_stays(tmp_path):
    settings = from_file(tmp_path, 'env_kwargs\N{NO-BREAK SPACE}= {city = "La\N{NO-BREAK SPACE}Paz"} # it\'s')
    assert settings.env_kwargs == {"city": "La\N{NO-BREAK SPACE}Paz"}


def test_a_config_of_format_1_keeps_its_rules_and_says_so(tmp_path):
    with pytest.warns(UserWarning, match="Delete that line"):
        assert from_file(tmp_path, "format_version = 1").revision == 1
    assert from_file(tmp_path, "seed = 1").revision == 3
    with warnings.catch_warnings(action="error"):
        assert from_file(tmp_path, "format_version = 1", revision=3).revision == 3


def test_a_presets_env_kwargs_go_only_to_its_own_env():
    assert make_settings("tqc", "parking-v0").env_kwargs == {"max_episode_steps": 100}
    borrowed = make_settings("tqc", "py:garage:make", {"preset": "parking-v0"})
    assert borrowed.her and not borrowed.env_kwargs


def test_flags_override_the_file_which_overrides_the_preset(tmp_path):
    settings = from_file(tmp_path, "seed = 1\nepochs = 3", seed=np.int64(2))
    assert (settings.seed, settings.epochs, settings.gamma) == (2, 3, 0.98)
    assert make_settings("ppo", "Unheard-v0").gamma == 0.99


def test_an_unknown_keyword_is_a_type_error_and_an_unknown_algorithm_gets_the_nearest():
    with pytest.raises(TypeError, match="Did you mean 'seed'"):
        make_settings("ppo", "CartPole-v1", {"sead": 1})
    with pytest.raises(ValueError, match="Did you mean 'td3'"):
        make_settings("td4", "CartPole-v1")


@given(st.sampled_from(list(ALGORITHMS)), st.text(min_size=1), st.integers(0, 2**63 - 1), st.floats(0, 1))
def test_a_written_config_reads_back_the_same(tmp_path, algorithm, env, seed, gamma):
    needed = {"dataset": "a/b-v0"} if hasattr(settings_class(algorithm), "dataset") else {}
    settings = make_settings(algorithm, env, {"seed": str(seed), "gamma": gamma, **needed})
    assert (settings.seed, settings.gamma) == (seed, gamma)
    (tmp_path / "config.toml").write_text(config_text(settings), encoding="utf-8")
    assert saved_settings(tmp_path / "config.toml") == settings
    assert make_settings(algorithm, env, {}, tmp_path / "config.toml") == settings


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_preset_and_default_keeps_the_rules_of_its_settings(algorithm):
    needed = {"dataset": "a/b-v0"} if hasattr(settings_class(algorithm), "dataset") else {}
    for pattern in ["*", *(env for preset in presets_of(algorithm) for env in preset["envs"])]:
        settings = make_settings(algorithm, pattern.replace("*", "1"), needed)
        assert make_settings(algorithm, settings.env, dataclasses.asdict(settings)) == settings
