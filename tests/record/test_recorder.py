import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rollick.envs import Compose, GrayScale, GymWrapper, SerialEnv, StepCounter, ToTensorImage, TransformedEnv
from rollick.record import PixelRenderTransform, VideoRecorder


class Shelf:
    """A logger that keeps its videos."""

    def __init__(self):
        self.videos = []

    def log_video(self, name, video, step, **kwargs):
        self.videos.append((name, step, video, kwargs))


class Fading(gymnasium.Env):
    """Draws ten times the number of its step, and ends at the fourth."""

    observation_space = gymnasium.spaces.Box(0, 9, (1,))
    action_space = gymnasium.spaces.Discrete(2)
    render_mode = "rgb_array"

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.count += 1
        return np.zeros(1, np.float32), 0.0, self.count == 4, False, {}

    def render(self):
        return np.full((6, 8, 3), 10 * self.count, np.uint8)


def drawn():
    return GymWrapper(Fading(), from_pixels=True)


@pytest.mark.parametrize(
    ("make", "options", "shades", "size"),
    [
        (drawn, {}, [10, 30], (6, 8)),
        (drawn, {"skip": 1, "center_crop": 4, "max_frames": 3}, [0, 10, 20], (4, 4)),
        (lambda: SerialEnv(3, drawn), {}, [10, 30], (12, 16)),
        (lambda: SerialEnv(2, drawn), {"make_grid": False}, [10, 10, 30, 30], (6, 8)),
        (lambda: TransformedEnv(drawn(), Compose(ToTensorImage(), GrayScale())), {}, [10, 30], (6, 8)),
        (lambda: GymWrapper(Fading()).append_transform(PixelRenderTransform()), {}, [10, 30], (6, 8)),
        (
            lambda: SerialEnv(2, lambda: GymWrapper(Fading())).append_transform(
                PixelRenderTransform(preproc=lambda pictures: pictures[0])
            ),
            {},
            [10, 30],
            (6, 8),
        ),
    ],
)
def test_a_video_has_the_envs_pictures(make, options, shades, size):
    shelf = Shelf()
    env = TransformedEnv(make(), VideoRecorder(shelf, "run", **options))
    env.rollout(9)
    env.transform.dump()
    env.transform.dump()
    [(name, step, video, _)] = shelf.videos
    assert (name, step, video.shape, video.dtype) == ("run", 0, (1, len(shades), 3, *size), torch.uint8)
    assert video[0, :, 0, 0, 0].tolist() == shades


def test_a_clone_dumps_each_episode_to_the_same_logger():
    shelf = Shelf()
    env = TransformedEnv(drawn(), VideoRecorder(shelf, "run", skip=1, dump_on_done=True, fps=5).clone())
    env.rollout(9, break_when_any_done=False)
    found = [(step, video.shape[1], options) for _, step, video, options in shelf.videos]
    assert found == [(0, 5, {"fps": 5}), (1, 5, {"fps": 5})]


def test_the_rows_that_go_on_keep_their_pictures_while_another_resets():
    shelf = Shelf()
    rows = SerialEnv(
        2, [lambda: TransformedEnv(drawn(), StepCounter(2)), lambda: TransformedEnv(drawn(), StepCounter(9))]
    )
    env = TransformedEnv(rows, Compose(VideoRecorder(shelf, "run", skip=1), ToTensorImage()))
    env.rollout(3, break_when_any_done=False)
    env.transform.dump()
    [(_, _, video, _)] = shelf.videos
    assert video[0, :, 0, 0, 0].tolist() == [0, 10, 20, 0, 10]
    assert video[0, :, 0, 0, -1].tolist() == [0, 10, 20, 20, 30]


def test_stored_steps_play_in_order():
    shelf = Shelf()
    recorder = VideoRecorder(shelf, "run")
    recorder(drawn().rollout(9))
    recorder.dump("stored", step=7)
    [(name, step, video, _)] = shelf.videos
    assert (name, step, video[0, :, 0, 0, 0].tolist()) == ("run_stored", 7, [0, 10, 20, 30])
    with pytest.raises(ValueError, match="before any transform that stacks"):
        recorder(TensorDict(pixels=torch.zeros(5, 6, 8)))


def test_drawing_is_in_the_specs_and_can_be_switched_off():
    env = GymWrapper(Fading()).append_transform(PixelRenderTransform(["view"]))
    env.check_env_specs()
    assert env.rollout(2)["next", "view"][:, 0, 0, 0].tolist() == [10, 20]
    env.transform.switch("off")
    assert "view" not in env.observation_spec and "view" not in env.rollout(2)
