"""Small networks, batches and losses, built from whichever library is given."""

import math
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from tensordict import TensorDict
from tensordict.nn import (
    CompositeDistribution,
    NormalParamExtractor,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
)
from tensordict.nn import TensorDictModule as Module
from tensordict.nn import TensorDictSequential as Chain
from torch import nn
from torch.distributions import Independent, Normal

Q_LEARNING = ["dqn", "discrete_cql", "c51", "qmix"]
DISCRETE = [*Q_LEARNING, "discrete_sac", "discrete_iql"]
ALGORITHMS = [*DISCRETE, "ddpg", "td3", "td3bc", "sac", "sac_v1", "redq", "tqc", "crossq", "cql", "iql"]
SUPPORT = [-3.0, -1.0, 1.0, 3.0]
NOISE, UNIFORM = 0.7, 0.8


class FixedNoise(Independent):
    """A Gaussian whose every draw lies NOISE deviations above its mean."""

    def __init__(self, loc, scale):
        super().__init__(Normal(loc, scale, validate_args=False), 1, validate_args=False)

    def rsample(self, sample_shape=()):
        return (self.mean + NOISE * self.stddev).expand(*sample_shape, *self.mean.shape)

    def sample(self, sample_shape=()):
        return self.rsample(sample_shape).detach()


@contextmanager
def fixed_noise():
    """Make TD3's noise, CQL's uniform actions and REDQ's choice of critics constant."""
    replacements = [
        (torch, "randn_like", lambda like, **_: torch.full_like(like, NOISE)),
        (torch, "randn", lambda size, **options: torch.full(size, NOISE, **options)),
        (torch, "rand_like", lambda like, **_: torch.full_like(like, UNIFORM)),
        (torch.Tensor, "uniform_", lambda self, low, high: self.fill_(low + UNIFORM * (high - low))),
        (torch, "randperm", lambda count, **_: torch.arange(count).flip(0)),
    ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        yield


class Joined(nn.Module):
    """A network of the user's own, which no plan can see into."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, *inputs):
        return self.layers(torch.cat(inputs, -1))


class Opaque(Chain):
    """A subclass, which has to be called on a TensorDict."""


class Networks:
    """An actor and its critics. ``kind`` is plain, trunk, custom, opaque, batch_norm, heads or agents."""

    def __init__(self, lib, kind="plain"):
        self.lib, self.kind = lib, kind
        self.group = ("agents",) if kind == "agents" else ()
        self.actions = [self.key("action")] if kind != "heads" else [("action", "left"), ("action", "right")]
        self.trunk, self.features = [], self.key("observation")
        if kind != "plain":
            norm = [nn.BatchNorm1d(3)] if kind == "batch_norm" else []
            body = nn.Sequential(nn.Linear(3, 3), *norm, nn.Tanh())
            self.trunk, self.features = (
                [Module(body, [self.features], [self.key("hidden")])],
                self.key("hidden"),
            )

    def key(self, name):
        return (*self.group, name) if self.group else name

    def mlp(self, inputs, outputs):
        if self.kind in ("custom", "batch_norm"):
            return Joined(nn.Linear(inputs, 5), nn.LayerNorm(5), nn.Tanh(), nn.Linear(5, outputs))
        return self.lib.modules.MLP(inputs, outputs, num_cells=[5])

    def chain(self, *modules):
        return (Opaque if self.kind == "opaque" else Chain)(*self.trunk, *modules)

    def deterministic_actor(self):
        width = 2 // len(self.actions)
        return self.chain(*[Module(self.mlp(3, width), [self.features], [key]) for key in self.actions])

    def stochastic_actor(self):
        def head(width, *group):
            network = nn.Sequential(self.mlp(3, 2 * width), NormalParamExtractor())
            return Module(network, [self.features], [(*group, "loc"), (*group, "scale")])

        if self.kind == "heads":
            sampler = ProbabilisticTensorDictModule(
                ["params"],
                self.actions,
                distribution_class=CompositeDistribution,
                distribution_kwargs={"distribution_map": dict.fromkeys(self.actions, FixedNoise)},
            )
            heads = [head(1, "params", *key) for key in self.actions]
            return ProbabilisticTensorDictSequential(*self.trunk, *heads, sampler)
        return self.lib.modules.ProbabilisticActor(
            self.chain(head(2, *self.group)),
            in_keys={"loc": self.key("loc"), "scale": self.key("scale")},
            out_keys=self.actions,
            distribution_class=FixedNoise,
        )

    def categorical_actor(self):
        return self.lib.modules.ProbabilisticActor(
            self.outputs("logits", 2),
            in_keys={"logits": self.key("logits")},
            out_keys=self.actions,
            distribution_class=self.lib.modules.OneHotCategorical,
        )

    def outputs(self, name, *shape):
        """Return a network from the observation to numbers of this shape."""
        network = self.mlp(3, math.prod(shape))
        network = nn.Sequential(network, nn.Unflatten(-1, shape)) if len(shape) > 1 else network
        return self.chain(Module(network, [self.features], [self.key(name)]))

    def q_network(self, quantiles=1):
        return self.chain(
            Module(self.mlp(5, quantiles), [self.features, *self.actions], [self.key("state_action_value")])
        )

    def v_network(self):
        return self.chain(Module(self.mlp(3, 1), [self.features], [self.key("state_value")]))

    def c51_network(self):
        modules, support, key = self.lib.modules, torch.tensor(SUPPORT), self.key("action_value")
        network = self.outputs("action_value", len(SUPPORT), 2)
        if not self.group:
            return modules.DistributionalQValueActor(network, support, action_space="one_hot")
        chooser = modules.DistributionalQValueModule("one_hot", support, key, None, [*self.actions, key])
        return Chain(network, Module(nn.LogSoftmax(-2), [key], [key]), chooser)

    def mixer(self):
        in_keys = [self.key("chosen_action_value"), self.key("observation")]
        return Module(self.lib.modules.QMixer((3,), 4, 3, "cpu"), in_keys, [self.key("team_value")])

    def dqn_network(self, *team):
        out_keys = [self.key(name) for name in ("action", "action_value", "chosen_action_value")]
        chooser = self.lib.modules.QValueModule("one_hot", action_value_key=out_keys[1], out_keys=out_keys)
        return type(self.chain(chooser))(*self.outputs("action_value", *team, 2).module, chooser)


def make_loss(lib, algorithm, kind="plain", **options):
    nets, losses = Networks(lib, kind), lib.objectives
    spec = {"action_spec": lib.data.Bounded(-1.0, 1.0, (2 // len(nets.actions),))}
    one_hot = {"action_space": "one_hot"} | options
    if algorithm in ("dqn", "discrete_cql"):
        loss = (losses.DQNLoss if algorithm == "dqn" else losses.DiscreteCQLLoss)(
            nets.dqn_network(), **one_hot
        )
    elif algorithm == "c51":
        loss = losses.DistributionalDQNLoss(nets.c51_network(), **{"gamma": 0.99} | options)
    elif algorithm == "qmix":
        loss = losses.QMixerLoss(nets.dqn_network(3), nets.mixer(), **one_hot)
        loss.set_keys(action="action", action_value="action_value")
        loss.set_keys(local_value=nets.key("chosen_action_value"), global_value=nets.key("team_value"))
    elif algorithm == "discrete_sac":
        critic = nets.outputs("action_value", 2)
        loss = losses.DiscreteSACLoss(nets.categorical_actor(), critic, **{"num_actions": 2} | one_hot)
    elif algorithm == "discrete_iql":
        critic = nets.outputs("state_action_value", 2)
        loss = losses.DiscreteIQLLoss(nets.categorical_actor(), critic, nets.v_network(), **one_hot)
    elif algorithm == "tqc":
        loss = losses.TQCLoss(
            nets.stochastic_actor(), nets.q_network(3), **spec | {"num_qvalue_nets": 2} | options
        )
    elif algorithm == "ddpg":
        loss = losses.DDPGLoss(nets.deterministic_actor(), nets.q_network(), **options)
    elif algorithm in ("td3", "td3bc"):
        loss = getattr(losses, f"{algorithm.upper()}Loss")(
            nets.deterministic_actor(), nets.q_network(), **spec | options
        )
    elif algorithm == "iql":
        loss = losses.IQLLoss(nets.stochastic_actor(), nets.q_network(), nets.v_network(), **options)
    else:
        kinds = {"redq": losses.REDQLoss, "cql": losses.CQLLoss, "crossq": losses.CrossQLoss}
        value = [nets.v_network()] if algorithm == "sac_v1" else []
        loss = kinds.get(algorithm, losses.SACLoss)(
            nets.stochastic_actor(), nets.q_network(), *value, **spec | options
        )
    if kind == "agents":
        names = ["reward", "action", "state_action_value", "action_value"]
        loss.set_keys(**{name: nets.key(name) for name in names if hasattr(loss.tensor_keys, name)})
        loss.set_keys(value=nets.key(loss.tensor_keys.value))
    return loss


def make_batch(algorithm, kind="plain", size=(6,)):
    """Return random steps. Of each three, one goes on, one is truncated and one terminates."""
    shape = (*size, 4) if kind == "agents" else size
    steps = {"observation": torch.randn(*shape, 3), "action": torch.rand(*shape, 2) * 2 - 1}
    after = {"observation": torch.randn(*shape, 3), "reward": torch.randn(*shape, 1)}
    if algorithm in DISCRETE:
        team = (3,) if algorithm == "qmix" else ()
        steps["action"] = nn.functional.one_hot(torch.randint(2, (*shape, *team)), 2)
    elif kind == "heads":
        steps["action"] = dict(zip(("left", "right"), steps["action"].chunk(2, -1), strict=True))
    if kind == "agents":
        steps, after = {"agents": TensorDict(steps, shape)}, {"agents": TensorDict(after, shape)}
    phase = (torch.arange(torch.Size(size).numel()) % 3).view(*size, 1)
    return TensorDict({**steps, "next": {**after, "done": phase > 0, "terminated": phase == 2}}, size)


def network_names(loss):
    return [
        name
        for name in ("actor", "qvalue", "value", "local_value", "mixer")
        if getattr(loss, f"{name}_network_params", None) is not None
    ]


def leaves(loss, name):
    """Return the tensors of ``<name>_network_params``, in the order of their keys."""
    params = getattr(loss, f"{name}_network_params")
    return [params[key] for key in sorted(params.keys(True, True), key=str)]


def terms_of(output):
    return {key: output[key] for key in sorted(output.keys()) if key.startswith("loss")}


def randomize(loss, targets=True):
    """Give every network, and then every target, weights of its own. The seed alone decides them."""
    generator = torch.Generator().manual_seed(1)
    for prefix in ("", "target_") if targets else ("",):
        for name in network_names(loss):
            for live, tensor in zip(leaves(loss, name), leaves(loss, prefix + name), strict=True):
                if live.requires_grad:
                    tensor.data.copy_(torch.randn(tensor.shape, generator=generator) * 0.5)
    return loss
