"""A loss changes the exploration type of its own thread only."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from rollick.envs import ExplorationType, exploration_type, set_exploration_type
from tests.objectives.every_loss import NAMES, batch_of, loss_of, networks


@pytest.mark.parametrize("name", NAMES)
def test_loss_keeps_exploration_type_of_other_thread(name):
    observed_types, modules = [], networks(name)
    with ThreadPoolExecutor(1) as other_thread:
        exploring = set_exploration_type(ExplorationType.RANDOM)
        other_thread.submit(exploring.__enter__).result()
        for module in (layer for network in modules for layer in network.modules()):
            module.register_forward_hook(
                lambda *_: observed_types.append(other_thread.submit(exploration_type).result())
            )
        try:
            loss_of(name, modules)(batch_of(name))
        finally:
            other_thread.submit(exploring.__exit__, None, None, None).result()
    assert set(observed_types) == {ExplorationType.RANDOM}
