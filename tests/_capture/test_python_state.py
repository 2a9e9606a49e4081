"""Python state that ordinary training scripts keep around an update is followed, or the update runs plainly."""

import dataclasses
import threading
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import rollick

TEMPERATURE, step = 1.0, 0


def test_a_rare_branch_on_a_counter_outside_is_never_missed():
    state, copies = types.SimpleNamespace(steps=0), torch.zeros(())

    @rollick.capture
    def update():
        if state.steps % 11 == 10:
            copies.add_(1)

    with pytest.warns(UserWarning, match="'steps' keeps changing"):
        for state.steps in range(55):
            update()
    assert copies == 5


def test_a_method_is_not_taken_for_a_number_of_the_same_name(monkeypatch):
    net, runs = nn.Linear(1, 1), []
    optimizer = torch.optim.SGD(net.parameters())
    update = rollick.capture(lambda: runs.append(net) or optimizer.step(), strict=True)
    for net.step in range(50):
        monkeypatch.setitem(globals(), "step", net.step)
        update()
    assert len(runs) < 15


class Agent(nn.Module):
    @torch.no_grad()
    def act(self, x):
        return self.scaled(x)

    def scaled(self, x):
        return x * TEMPERATURE


@dataclasses.dataclass(slots=True)
class Slotted:
    rate: float = 1.0


class WithDefault:
    rate = 1.0


def test_slots_overridden_defaults_and_what_a_modules_methods_read_are_followed(monkeypatch):
    agent, slotted, defaulted, x = Agent(), Slotted(), WithDefault(), torch.ones(())
    captured = rollick.capture(lambda x: agent.act(x) * slotted.rate * defaulted.rate, strict=True)
    for edit, expected in [
        (lambda: monkeypatch.setitem(globals(), "TEMPERATURE", 2.0), 2),
        (lambda: setattr(slotted, "rate", 3.0), 6),
        (lambda: setattr(defaulted, "rate", 5.0), 30),
    ]:
        for _ in range(4):
            captured(x)
        edit()
        assert captured(x) == expected


def test_a_tensor_that_it_stores_at_each_call_never_goes_stale():
    agent = types.SimpleNamespace()

    @rollick.capture
    def update(x):
        agent.td_error = 2 * x

    with pytest.warns(UserWarning, match="stores a new tensor in 'td_error'"):
        for value in range(7):
            update(torch.tensor(value))
            assert agent.td_error == 2 * value


OWN = torch.Generator()


def forked():
    with torch.random.fork_rng():
        return torch.rand(3)


SEEDINGS = {
    "default": lambda: (torch.manual_seed(3), torch.rand(3))[1],
    "as it was seeded": lambda: (torch.manual_seed(0), torch.rand(3))[1],
    "own": lambda: torch.rand(3, generator=OWN.manual_seed(3)),
    "forked": forked,
}


@pytest.mark.parametrize("name", SEEDINGS)
def test_a_function_that_sets_a_generator_runs_plainly(name):
    def run(function):
        torch.manual_seed(0)
        OWN.manual_seed(0)
        return [function() for _ in range(6)], torch.get_rng_state(), OWN.get_state()

    with pytest.warns(UserWarning, match="seeds a generator"):
        assert_close(run(rollick.capture(SEEDINGS[name])), run(SEEDINGS[name]), rtol=0, atol=0)


def test_another_threads_draws_are_not_taken_for_seeding():
    def function(x):
        thread = threading.Thread(target=torch.rand, args=(3,))
        thread.start()
        thread.join()
        return x + 1

    assert rollick.capture(function, strict=True)(torch.ones(())) == 2


def test_a_learning_rate_that_is_loaded_beside_the_same_moments_is_used():
    weight = torch.zeros((), requires_grad=True)
    optimizer = torch.optim.Adam([weight], lr=1.0)
    update = rollick.capture(
        lambda: (optimizer.zero_grad(), weight.backward(), optimizer.step()), strict=True
    )
    update.repeat(4)
    update()
    saved = optimizer.state_dict()
    saved["param_groups"][0]["lr"] = 10.0
    optimizer.load_state_dict(saved)
    update()
    assert_close(weight.detach(), torch.tensor(-15.0), rtol=1e-4, atol=0)
