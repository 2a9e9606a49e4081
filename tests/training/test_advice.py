"""What a user got wrong is named, with a way out that is open to them."""

import gymnasium
import pytest

import rollick
from rollick.training import Callback
from tests.training.short_runs import checkpoints, short


def test_a_policy_names_the_mask_that_it_also_needs(tmp_path):
    run = short("ppo", tmp_path, "FrozenLake-v1", wrappers=[WithMask], total_frames=32, capture=False)
    with pytest.raises(ValueError, match=r"Give it a dict with .*'action_mask'"):
        rollick.load(run)(3)


class WithMask(gymnasium.Wrapper):
    def action_masks(self):
        return [True, True, False, True]


def test_a_callback_whose_state_could_not_be_loaded_is_refused_at_the_start(tmp_path):
    class Forgetful(Callback):
        def state_dict(self):
            return {}

    with pytest.raises(TypeError, match="both state_dict and load_state_dict"):
        short("ppo", tmp_path, callbacks=[Forgetful()])


def test_a_state_that_cannot_be_saved_later_does_not_cost_the_checkpoint(tmp_path):
    class Hoarder(Callback):
        status = None

        def on_batch(self, status):
            self.status = status

        def state_dict(self):
            return {"status": self.status}

        def load_state_dict(self, state):
            self.status = state["status"]

    with pytest.raises(TypeError, match="callback Hoarder is not saved"):
        short("ppo", tmp_path, callbacks=[Hoarder()], total_frames=64, capture=False)
    assert checkpoints(tmp_path) == ["000000000064"]
    assert rollick.training.resume(tmp_path).finished


def test_a_callback_cannot_log_into_the_episodes_columns(tmp_path):
    with pytest.raises(ValueError, match="is taken"):
        short("ppo", tmp_path, on_progress=lambda status: status.log("episode_length", 1), capture=False)
