"""Whole updates, captured, equal plain ones: for each kind of network, optimiser and way to use gradients."""

import copy
import functools

import pytest
import torch
from tensordict import TensorDict
from torch import nn, optim
from torch.testing import assert_close

import rollick
from rollick._capture import graphs
from rollick.data import Categorical
from rollick.modules import MLP, EGreedyModule, QValueActor
from rollick.objectives import DQNLoss, FlatAdam, HardUpdate, SoftUpdate

strict = functools.partial(rollick.capture, strict=True)


@pytest.fixture(params=["tape", "pretended graphs", pytest.param("graphs", marks=pytest.mark.cuda)])
def player(request, monkeypatch):
    """Options for `compare`. A pretended graph runs its operations on the CPU at each replay."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # its rounding is coarser than the test's
    if request.param == "pretended graphs":
        monkeypatch.setattr(graphs, "DEVICE", "cpu")
        monkeypatch.setattr(graphs, "capture_graph", lambda function, *_: function)
    return {"device": "cuda" if request.param == "graphs" else "cpu", "cuda_graph": request.param != "tape"}


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(4, 3, batch_first=True)

    def forward(self, x):
        return self.rnn(x.view(-1, 4, 4))[0][:, -1]


NETWORKS = {
    "mlp": lambda: nn.Sequential(nn.Linear(16, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 3)),
    "conv": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 4, 4)), nn.Conv2d(1, 3, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    ),
    "gru": lambda: Recurrent(nn.GRU),
    "lstm": lambda: Recurrent(nn.LSTM),
    "batch norm": lambda: nn.Sequential(nn.Linear(16, 3, bias=False), nn.BatchNorm1d(3)),
    "dropout": lambda: nn.Sequential(nn.Linear(16, 8), nn.Dropout(), nn.Linear(8, 3)),
}
OPTIMIZERS = {
    "FlatAdam": functools.partial(FlatAdam, max_grad_norm=0.5, weight_decay=0.01),
    "Adam": optim.Adam,
    "AdamW": functools.partial(optim.AdamW, fused=True, weight_decay=0.5),
    "amsgrad": functools.partial(optim.Adam, amsgrad=True),
    "SGD": functools.partial(optim.SGD, momentum=0.9, foreach=True),
    "RMSprop": optim.RMSprop,
}


def compare(loop, network="mlp", optimizer="FlatAdam", device="cpu", **options):
    """Run ``loop(wrap, net, optimizer, batches)`` plainly and captured, and return what was captured."""
    outcomes, made = [], []
    for wrap in (
        (lambda function: function),
        (lambda function: made.append(strict(function, **options)) or made[-1]),
    ):
        torch.manual_seed(0)
        net = NETWORKS[network]().to(device)
        stepper = OPTIMIZERS[optimizer](net.parameters(), lr=0.01)
        results = loop(wrap, net, stepper, torch.randn(7, 6, 16, device=device))
        gradients = [each.grad for each in net.parameters()]
        outcomes.append(
            (
                results,
                net.state_dict(),
                gradients,
                stepper.state_dict()["state"],
                torch.rand(1, device=device),
            )
        )
    assert_close(*outcomes, rtol=1e-3, atol=1e-5)
    return made


def usual(wrap, net, optimizer, batches, schedule_inside=False):
    schedule = optim.lr_scheduler.StepLR(optimizer, 3, 0.5)

    @wrap
    def update(x):
        loss = (net(x) - x[:, :3]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        if schedule_inside:
            schedule.step()
        return loss, norm

    results = []
    for x in batches:
        results.append(update(x))
        if not schedule_inside:
            schedule.step()
    return results, schedule.get_last_lr()


@pytest.mark.parametrize("network", NETWORKS)
def test_any_network(network, player):
    (update,) = compare(usual, network, **player)
    if network == "mlp" and not player["cuda_graph"]:
        assert [report.in_torch for report in update.report()] == [()]


@pytest.mark.parametrize("schedule_inside", [False, True])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_any_optimizer_with_its_schedule(optimizer, schedule_inside, player):
    loop = functools.partial(usual, schedule_inside=schedule_inside)
    (update,) = compare(loop, optimizer=optimizer, **player)
    if not player["cuda_graph"]:
        name = "Adam" if optimizer == "amsgrad" else optimizer
        expected = [f"{name}.step"] * ("Adam" not in optimizer) + ["StepLR.step"] * schedule_inside
        assert {report.in_torch for report in update.report()} == {tuple(expected)}


@pytest.mark.parametrize("optimizer", ["FlatAdam", "Adam"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_accumulate_over_calls(optimizer, set_to_none, player):
    def loop(wrap, net, optimizer, batches):
        backward = wrap(lambda x: net(x).square().mean().backward())
        step = wrap(lambda: (optimizer.step(), optimizer.zero_grad(set_to_none))[0])
        for index, x in enumerate([*batches, *batches]):
            backward(x)
            if index % 5 == 4:
                net(x).sum().backward()  # plain torch adds to the same gradients
            if index % 3 == 2:
                step()

    compare(loop, optimizer=optimizer, **player)


@pytest.mark.parametrize("optimizer", ["FlatAdam", "Adam"])
def test_for_each_steps_through_minibatches(optimizer, player):
    def loop(wrap, net, optimizer, batches):
        rows = batches.flatten(0, 1)

        @wrap
        def update(index):
            for half in index.chunk(2):
                (loss := net(rows[half]).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        net(rows).mean().backward()  # so the first call differs from the rest
        indices = torch.randint(len(rows), (6, 4), device=rows.device)
        return (
            update.for_each(indices) if hasattr(update, "for_each") else torch.stack([*map(update, indices)])
        )

    compare(loop, optimizer=optimizer, **player)


def test_edits_between_calls_are_obeyed():
    def loop(wrap, net, optimizer, batches):
        @wrap
        def update(x):
            optimizer.zero_grad()
            net(x).square().mean().backward()
            optimizer.step()

        saved = copy.deepcopy(optimizer.state_dict())
        for edit in [
            lambda: None,
            lambda: optimizer.param_groups[0].update(lr=0.1, betas=(0.5, 0.6), eps=0.01),
            lambda: optimizer.param_groups[0].update(weight_decay=0.0),
            lambda: setattr(optimizer, "max_grad_norm", 0.01),
            lambda: net[0].requires_grad_(False),
            lambda: optimizer.load_state_dict(saved),
            lambda: net[0].requires_grad_(True),
        ]:
            edit()
            for x in batches[:4]:
                update(x)
        return optimizer.grad_norm

    compare(loop)


def test_a_hook_on_flat_adam_is_called_at_each_step():
    def loop(wrap, net, optimizer, batches):
        steps = torch.zeros(())
        optimizer.register_step_post_hook(lambda *_: steps.add_(1))
        return usual(wrap, net, optimizer, batches), steps

    compare(loop)


def test_resuming_at_any_call_is_exact():
    def run(cut):
        torch.manual_seed(0)
        net = NETWORKS["dropout"]()
        optimizer, update = FlatAdam(net.parameters(), max_grad_norm=1.0), None

        def function(x):
            optimizer.zero_grad()
            net(x).tanh().mean().backward()
            optimizer.step()

        for index in range(5):
            if index == cut:
                net, saved = copy.deepcopy(net), optimizer.state_dict()
                optimizer = FlatAdam(net.parameters(), max_grad_norm=1.0)
                optimizer.load_state_dict(saved)
            update = strict(function) if index in (0, cut) else update
            update(torch.randn(6, 16))
        return net.state_dict()

    for cut in 1, 2, 3:
        assert_close(run(cut), run(None), rtol=0, atol=0)


def test_a_learning_rate_that_is_set_inside_runs_plainly():
    weight = nn.Parameter(torch.zeros(()))
    optimizer = optim.SGD([weight], lr=1.0)

    @rollick.capture
    def update():
        optimizer.zero_grad()
        weight.backward()
        optimizer.param_groups[0]["lr"] *= 2
        optimizer.step()

    with pytest.warns(UserWarning, match="changes an optimiser's settings"):
        update.repeat(3)
    assert weight == -14


@pytest.mark.parametrize("updater", ["soft", "hard"])
def test_targets_and_exploration_step_at_every_call(updater):
    def run(wrap):
        torch.manual_seed(0)
        actor = QValueActor(MLP(4, 2, num_cells=[8]), in_keys=["observation"], spec=Categorical(2))
        loss, exploration = DQNLoss(actor, action_space="categorical"), EGreedyModule(Categorical(2))
        targets = (
            SoftUpdate(loss, tau=0.1)
            if updater == "soft"
            else HardUpdate(loss, value_network_update_interval=3)
        )
        optimizer, errors = FlatAdam(loss.parameters(), 0.1), []

        @wrap
        def update(batch, frames):
            optimizer.zero_grad()
            loss(batch)["loss"].backward()
            optimizer.step()
            targets.step()
            exploration.step(frames)

        for index in range(7):
            targets.eps = 0.9 if index < 5 else 0.5
            done = torch.rand(5, 1) < 0.3
            after = {
                "observation": torch.randn(5, 4),
                "reward": torch.randn(5, 1),
                "done": done,
                "terminated": done,
            }
            batch = TensorDict(
                observation=torch.randn(5, 4), action=torch.randint(2, (5,)), next=after, batch_size=[5]
            )
            update(batch, 10 + index // 6)
            errors.append(batch["td_error"])
        return errors, loss.state_dict(), targets.state_dict(), exploration.state_dict()

    assert_close(run(strict), run(lambda function: function), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    "edit",
    [
        lambda adam, extra: adam.load_state_dict(copy.deepcopy(adam.state_dict())),
        lambda adam, extra: adam.state.clear(),
        lambda adam, extra: adam.add_param_group({"params": [extra], "lr": 0.3}),
        lambda adam, extra: adam.param_groups[0].update(weight_decay=0.5, betas=(0.5, 0.6)),
        lambda adam, extra: adam.param_groups[0].update(maximize=True),
        lambda adam, extra: adam.register_step_post_hook(lambda *_: extra.data.add_(1).grad),
    ],
)
def test_torchs_adam_is_recorded_whole_and_follows_edits(edit):
    def run(wrap):
        weight, extra = (torch.linspace(1, 2, 3, requires_grad=True) for _ in range(2))
        adam = optim.Adam([weight], lr=0.1, weight_decay=0.1)

        @wrap
        def update(x):
            weight.grad = extra.grad = None
            (weight * extra * x).sin().sum().backward()
            adam.step()

        for step in range(9):
            if step == 5:
                edit(adam, extra)
            update(torch.full((3,), step / 4))
        return weight, extra, adam.state_dict()["state"]

    torch.testing.assert_close(
        run(functools.partial(rollick.capture, strict=True)), run(lambda function: function)
    )
