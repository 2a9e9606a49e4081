import math

import numpy as np
import pytest
import torch

from rollick._core.checks import whole_number
from rollick.data import Categorical, LazyTensorStorage, MultiStep
from rollick.envs import CatFrames, FrameSkipTransform, GymEnv, NoopResetEnv, Resize, SerialEnv, native

COUNTS = {
    "whole_number": lambda n: whole_number("n", n),
    "SerialEnv": lambda n: SerialEnv(n, lambda: GymEnv("CartPole-v1")).num_workers,
    "CompiledEnv": lambda n: native.CartPole(n).batch_size[0],
    "GymEnv": lambda n: GymEnv("CartPole-v1", frame_skip=n).frame_skip,
    "rollout": lambda n: len(GymEnv("Pendulum-v1").rollout(n)),
    "FrameSkipTransform": lambda n: FrameSkipTransform(n).frame_skip,
    "NoopResetEnv": lambda n: NoopResetEnv(n).noops,
    "CatFrames": lambda n: CatFrames(n, -1).N,
    "Resize": lambda n: Resize((n, 3)).w,
    "Categorical": lambda n: Categorical(n).n,
    "LazyTensorStorage": lambda n: LazyTensorStorage(n).max_size,
    "MultiStep": lambda n: MultiStep(0.9, n).n_steps,
}


@pytest.mark.parametrize("count_of", COUNTS.values(), ids=COUNTS)
def test_every_count_takes_and_refuses_the_same_values(count_of):
    for value in (2, 2.0, np.int64(2), np.float32(2), torch.tensor(2)):
        assert type(count_of(value)) is int
        assert count_of(value) == 2
    for value in (0, -1, 2.5, True, np.True_, "2", math.nan, math.inf, [2], torch.ones(2)):
        with pytest.raises(ValueError, match="whole number of at least 1"):
            count_of(value)
