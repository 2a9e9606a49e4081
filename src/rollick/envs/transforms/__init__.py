"""Transforms: changes to what an env gives and takes, or to what a replay buffer returns."""

from rollick.envs.transforms._hooks import _apply_to_composite as _apply_to_composite
from rollick.envs.transforms.action_mask import ActionMask
from rollick.envs.transforms.base import ObservationTransform, Transform
from rollick.envs.transforms.cat_frames import CatFrames
from rollick.envs.transforms.compose import Compose
from rollick.envs.transforms.counters import InitTracker, RewardSum, StepCounter
from rollick.envs.transforms.elementwise import (
    ClipTransform,
    DoubleToFloat,
    DTypeCastTransform,
    RewardClipping,
    RewardScaling,
    SignTransform,
)
from rollick.envs.transforms.env import AutoResetEnv, AutoResetTransform, TransformedEnv
from rollick.envs.transforms.finite import FiniteTensorDictCheck
from rollick.envs.transforms.forms import BatchSizeTransform, DeviceCastTransform
from rollick.envs.transforms.images import CenterCrop, GrayScale, Resize, ToTensorImage
from rollick.envs.transforms.keys import ExcludeTransform, RenameTransform, SelectTransform
from rollick.envs.transforms.lives import EndOfLifeTransform
from rollick.envs.transforms.normalization import ObservationNorm, VecNorm, VecNormV2
from rollick.envs.transforms.primer import TensorDictPrimer
from rollick.envs.transforms.repeats import FrameSkipTransform, NoopResetEnv
from rollick.envs.transforms.sequences import BurnInTransform, RandomCropTensorDict, Reward2GoTransform
from rollick.envs.transforms.shapes import (
    CatTensors,
    FlattenObservation,
    PermuteTransform,
    SqueezeTransform,
    UnsqueezeTransform,
)

__all__ = [
    "ActionMask",
    "AutoResetEnv",
    "AutoResetTransform",
    "BatchSizeTransform",
    "BurnInTransform",
    "CatFrames",
    "CatTensors",
    "CenterCrop",
    "ClipTransform",
    "Compose",
    "DTypeCastTransform",
    "DeviceCastTransform",
    "DoubleToFloat",
    "EndOfLifeTransform",
    "ExcludeTransform",
    "FiniteTensorDictCheck",
    "FlattenObservation",
    "FrameSkipTransform",
    "GrayScale",
    "InitTracker",
    "NoopResetEnv",
    "ObservationNorm",
    "ObservationTransform",
    "PermuteTransform",
    "RandomCropTensorDict",
    "RenameTransform",
    "Resize",
    "Reward2GoTransform",
    "RewardClipping",
    "RewardScaling",
    "RewardSum",
    "SelectTransform",
    "SignTransform",
    "SqueezeTransform",
    "StepCounter",
    "TensorDictPrimer",
    "ToTensorImage",
    "Transform",
    "TransformedEnv",
    "UnsqueezeTransform",
    "VecNorm",
    "VecNormV2",
]
