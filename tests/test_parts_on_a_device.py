"""Losses, estimators, policies and buffers give on an accelerator what they give on the CPU."""

import tempfile
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from torch.utils._python_dispatch import TorchDispatchMode

from rollick import data, modules
from rollick.objectives import FlatAdam, SoftUpdate, value
from tests import simulated_device
from tests.objectives.every_loss import NAMES, batch_of, loss_of, networks
from tests.simulated_device import tree_leaves, tree_map


class DrawingOnTheCpu(TorchDispatchMode):
    """Makes every device draw the same random numbers."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        device = kwargs.get("device") or next((x.device for x in args if torch.is_tensor(x)), "cpu")
        host_args, host_kwargs = tree_map(to_cpu, (args, kwargs))
        drawn = func(*host_args, **host_kwargs)
        return args[0].copy_(drawn) if func._schema.is_mutable else drawn.to(device)


def to_cpu(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return value.to("cpu", non_blocking=False) if isinstance(value, torch.Tensor | TensorDict) else value


def steps_on(device):
    generator = torch.Generator().manual_seed(0)
    seen, following = torch.randn(2, 2, 12, 3, generator=generator)
    done = (torch.arange(24) % 6 == 5).view(2, 12, 1)
    after = {
        "observation": following,
        "reward": seen[..., :1],
        "done": done,
        "terminated": done & (seen[..., :1] > 0),
    }
    steps = {"observation": seen, "action": seen[..., 1:].tanh(), "is_init": done.roll(1, 1), "next": after}
    return TensorDict(steps, [2, 12]).to(device)


def train(name, moves_the_loss, device):
    """Programs either move the loss, or only the networks that they give it."""
    start = loss_of(name, networks(name)).state_dict()
    parts, batch = networks(name), batch_of(name).to(device)
    loss = loss_of(name, parts).to(device) if moves_the_loss else loss_of(name, [x.to(device) for x in parts])
    loss.load_state_dict(start)
    torch.manual_seed(1)  # an ensemble has drawn its weights from its device's generator
    optimizer, results = FlatAdam(loss.parameters(), lr=0.01, eps=0.01), []
    targets = [SoftUpdate(loss, tau=0.5)] if name in ("sac", "dqn", "td3") else []
    for _ in range(2):
        with DrawingOnTheCpu():
            terms = {key: term for key, term in loss(batch.copy()).items() if key.startswith("loss")}
        optimizer.zero_grad()
        sum(terms.values()).backward()
        for each in optimizer, *targets:
            each.step()
        results.append(terms)
    return results


def estimate(make, device):
    critic = modules.ValueOperator(modules.MLP(3, 1, num_cells=[4])).to(device)
    return make(gamma=0.9, value_network=critic)(steps_on(device))


def explore(make, device):
    """The module itself stays on the CPU."""
    steps = steps_on(device)[:, 0]
    module = make(data.Bounded(-1, 1, (2,), device=device))
    module.step(10)
    with DrawingOnTheCpu():
        return module(module(steps))["action"]


def draw(make, device):
    numbers = steps_on(device)["observation"]
    distribution = make(numbers, numbers.exp())
    with DrawingOnTheCpu():
        drawn = distribution.sample()
    return drawn, distribution.log_prob(drawn), distribution.deterministic_sample


def remember(kind, device):
    module = kind(3, 4, in_key="observation", out_key="features").to(device)
    with modules.set_recurrent_mode(True):
        return module(steps_on(device))["features"]


def replay(sampler, storage, device):
    def make():
        return data.TensorDictReplayBuffer(
            storage=storage(20, device=device), sampler=sampler(), batch_size=4
        )

    buffer, loaded = make(), make()
    buffer.extend(steps_on(device).reshape(-1)[:18])
    buffer.extend(steps_on(device).reshape(-1)[18:])
    first = buffer.sample()
    buffer.update_tensordict_priority(first.set("td_error", first["observation"][:, 0].abs()))
    with tempfile.TemporaryDirectory() as folder:
        buffer.dumps(folder)
        loaded.loads(folder)
    return first, loaded.sample()


def join_steps(device):
    return data.MultiStep(0.9, 3)(steps_on(device))


SAMPLERS = {
    "random": data.RandomSampler,
    "no replacement": data.SamplerWithoutReplacement,
    "prioritized": partial(data.PrioritizedSampler, 20, 0.7, 0.5),
    "slices": partial(data.SliceSampler, slice_len=2),
    "prioritized slices": partial(data.PrioritizedSliceSampler, 20, 0.7, 0.5, slice_len=2),
}
ESTIMATORS = {
    "td0": value.TD0Estimator,
    "td1": value.TD1Estimator,
    "td lambda": partial(value.TDLambdaEstimator, lmbda=0.8),
    "gae": partial(value.GAE, lmbda=0.8, average_gae=True),
}
EXPLORERS = {
    "greedy": partial(modules.EGreedyModule, eps_init=0.5),
    "gaussian": modules.AdditiveGaussianModule,
    "correlated": modules.OrnsteinUhlenbeckProcessModule,
}
DISTRIBUTIONS = {
    "tanh normal": partial(modules.TanhNormal, low=-2, high=3),
    "truncated normal": modules.TruncatedNormal,
    "normal": modules.IndependentNormal,
    "one-hot": lambda logits, _: modules.OneHotCategorical(logits),
    "masked": lambda logits, _: modules.MaskedCategorical(logits, mask=logits > logits.amin(-1, True)),
}
CASES = {
    **{f"{name} loss, {moves}": partial(train, name, moves) for name in NAMES for moves in (False, True)},
    **{f"{name} estimator": partial(estimate, make) for name, make in ESTIMATORS.items()},
    **{f"{name} exploration": partial(explore, make) for name, make in EXPLORERS.items()},
    **{f"{name} distribution": partial(draw, make) for name, make in DISTRIBUTIONS.items()},
    **{kind.__name__: partial(remember, kind) for kind in (modules.GRUModule, modules.LSTMModule)},
    **{f"{name} replay": partial(replay, make, data.LazyTensorStorage) for name, make in SAMPLERS.items()},
    "list replay": partial(replay, data.RandomSampler, data.ListStorage),
    "n steps": join_steps,
}


def compare(case, device):
    results = []
    for place in "cpu", device:
        torch.manual_seed(0)
        results.append(CASES[case](place))
    assert tree_leaves(results[1])[0].device.type == device
    torch.testing.assert_close(*tree_map(to_cpu, results), rtol=1e-3, atol=1e-4, msg=f"{case}: {{}}".format)


def compare_all():
    for case in CASES:
        compare(case, "sim")


def test_on_a_simulated_device():
    simulated_device.run(compare_all)


@pytest.mark.cuda
@pytest.mark.parametrize("case", CASES)
def test_on_cuda(case):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        compare(case, "cuda")
