"""User code may be annotated with names that are imported only under TYPE_CHECKING."""

import inspect
import pickle
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import gymnasium
import pytest
import torch
from torch import nn

import rollick
from rollick._core.workers.pickling import serialize
from rollick.collectors import Collector, MultiSyncCollector
from rollick.data import Bounded
from rollick.envs import CompiledEnv, EnvCreator, GymEnv, ParallelEnv
from rollick.training import export, train_seeds
from rollick.training.algorithms import PPOSettings
from rollick.training.settings.fields import declared_settings
from tests.training.short_runs import short, tiny_settings

if TYPE_CHECKING:
    from collections.abc import Sequence

    from gymnasium import Env
    from numpy.typing import NDArray
    from torch import Tensor

    from rollick.data import Composite
    from rollick.envs import EnvBase


def define_user_code():
    """Return local definitions, which are pickled by value like those of a script or a notebook."""

    def make_simulator(sizes: tuple[Tensor, ...] = (), names: Sequence[str] = ()) -> Env:
        assert isinstance(sizes, tuple)
        return gymnasium.make("Pendulum-v1")

    def wrap(env: Env, limits: Sequence[float]) -> Env:
        return gymnasium.wrappers.ClipReward(env, *limits)

    class Encoder(nn.Module):
        def __init__(self, spec: Composite) -> None:
            super().__init__()
            self.layer = nn.Linear(3, 4)

        def forward(self, observations: dict[str, Tensor]) -> Tensor:
            return self.layer(observations["observation"])

    return {
        "env": make_simulator,
        "env_kwargs": {"sizes": [1], "names": ["a"]},
        "wrappers": [(wrap, {"limits": [-5.0, 0.0]})],
        "encoder": Encoder,
    }


@pytest.mark.parametrize("options", [{}, {"processes": 2}, {"collector": "processes"}], ids=str)
def test_train_accepts_factory_wrapper_and_encoder(options, tmp_path):
    run = short("ppo", tmp_path, total_frames=64, **define_user_code(), **options)
    assert run.summary["frames"] == 64


def test_train_seeds_accepts_factory_wrapper_and_encoder(tmp_path):
    settings = tiny_settings("ppo") | define_user_code() | {"total_frames": 64}
    train_seeds("ppo", seeds=[0], out=tmp_path, **settings)
    assert (tmp_path / "seed0" / "summary.json").exists()


class ImportableEncoder(nn.Module):
    def __init__(self, spec: Composite) -> None:
        super().__init__()
        self.layer = nn.Linear(3, 4)

    def forward(self, observations: dict[str, Tensor]) -> Tensor:
        return self.layer(observations["observation"])


def test_export_accepts_encoder(tmp_path):
    run = short("ppo", tmp_path, "Pendulum-v1", total_frames=64, encoder=f"py:{__name__}:ImportableEncoder")
    export(run, tmp_path / "policy.pt2", trust=True)
    observation = torch.ones(1, 3)
    action = torch.export.load(tmp_path / "policy.pt2").module()(observation)
    torch.testing.assert_close(action, rollick.load(run, trust=True)(observation))


def test_parallel_env_and_collectors_accept_factory_and_policy():
    def make_env() -> EnvBase:
        return GymEnv("Pendulum-v1")

    class Policy(nn.Module):
        def forward(self, observation: Tensor) -> Tensor:
            return observation[..., :1]

    with ParallelEnv(2, EnvCreator(make_env)) as env:
        steps = env.rollout(3, Policy())
    assert torch.equal(steps["action"], steps["observation"][..., :1])
    for collector_class, factory in (Collector, make_env), (MultiSyncCollector, [make_env]):
        collector = collector_class(factory, Policy(), frames_per_batch=4, total_frames=4)
        [steps] = collector
        assert torch.equal(steps["action"], steps["observation"][..., :1])
        collector.shutdown()


def test_compiled_env_accepts_annotated_dynamics():
    def reset(state: NDArray, random) -> None:
        state[0] = 1.0

    def step(state: NDArray, action: NDArray, random):
        return state[0], False

    env = CompiledEnv(reset, step, 2, state_size=1, action_spec=Bounded(-1, 1, (1,)), max_steps=5)
    assert env.rollout(3)["next", "reward"].eq(1).all()


def test_signature_of_env_subclass_lists_its_parameters():
    class ScaledEnv(GymEnv):
        def __init__(self, scale: Tensor) -> None:
            super().__init__("Pendulum-v1")

    assert list(inspect.signature(ScaledEnv).parameters) == ["scale"]


def test_serialized_function_keeps_closure_defaults_attributes_and_recursion():
    offset = 10

    def count_down(count: Tensor, step=1, *, scale=2) -> torch.missing_module.Name:
        return count_down(count - step) if count else offset * scale

    count_down.label = "label"
    restored = pickle.loads(serialize(count_down))
    assert (restored(3), restored.label, restored.__qualname__) == (20, "label", count_down.__qualname__)
    assert restored.__annotations__ == {"count": "Tensor", "return": "torch.missing_module.Name"}


def test_serialized_dataclass_and_generic_class_exclude_module_globals(monkeypatch):
    @dataclass
    class Config:
        count: int = 3
        weights: Tensor | None = None
        history: dict[str, Tensor] | None = None

    class Box[Item: Tensor]:
        def __init__(self, item: Item) -> None:
            self.item = item

    monkeypatch.setitem(globals(), "unpicklable_generator", (index for index in ()))
    restored = pickle.loads(serialize(Box(Config(count=4))))
    assert (restored.item.count, restored.item.weights) == (4, None)


def test_settings_class_accepts_annotated_class_variable():
    @dataclass(frozen=True, kw_only=True)
    class CustomSettings(PPOSettings):
        helper: ClassVar[Tensor | None] = None

    assert declared_settings(CustomSettings) == declared_settings(PPOSettings)
