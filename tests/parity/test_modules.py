"""Networks, actors and distributions with the same weights, as programs that both libraries run."""

import itertools

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule


def numbers(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def filled(module):
    for number, parameter in enumerate(module.parameters()):
        parameter.data.copy_(numbers(*parameter.shape, seed=number) / 3)
    return module


def networks(lib):
    modules = lib.modules
    built = [
        (modules.MLP(3, 2), numbers(5, 3)),
        (modules.MLP(3, (2, 2), depth=1, num_cells=7, activate_last_layer=True), numbers(5, 3)),
        (modules.ConvNet(2, num_cells=[4, 3], kernel_sizes=3, strides=[2, 1]), numbers(2, 5, 2, 9, 9)),
        (modules.ConvNet(2), numbers(2, 9, 9)),
    ]
    return [(filled(network)(inputs).detach(), list(network.state_dict())) for network, inputs in built]


def actors(lib):
    modules, spec = lib.modules, lib.data.Bounded(-2, 4, (2,))
    shared = TensorDictModule(modules.MLP(3, 4), ["observation"], ["hidden"])
    both = modules.ActorValueOperator(
        shared,
        modules.Actor(modules.MLP(4, 2), ["hidden"]),
        modules.ValueOperator(modules.MLP(4, 1), ["hidden"]),
    )
    filled(both)
    stochastic = modules.ProbabilisticActor(
        TensorDictModule(
            lambda seen: (seen[..., :2], seen[..., 1:].exp()), ["observation"], ["loc", "scale"]
        ),
        ["loc", "scale"],
        spec=spec,
        distribution_class=modules.TanhNormal,
        distribution_kwargs={"low": -2.0, "high": 4.0},
        return_log_prob=True,
    )
    built = [both, both.get_policy_operator(), both.get_value_operator(), stochastic]
    built += [modules.TanhModule(["observation"], ["action"], low=-2.0, high=4.0)]
    built += [modules.Actor(filled(modules.MLP(3, 2)), spec=lib.data.Bounded(0, 0.1, (2,)), safe=True)]
    for choice in (lib.data.OneHot(3), lib.data.Categorical(3)):
        built += [modules.QValueActor(filled(modules.MLP(3, 3)), spec=choice, action_mask_key="mask")]
    batch = TensorDict(
        {"observation": numbers(5, 3), "mask": torch.tensor([True, False, True]).expand(5, 3)}, [5]
    )
    with torch.no_grad(), lib.envs.set_exploration_type(lib.envs.ExplorationType.DETERMINISTIC):
        return [(module(batch.clone()), list(module.out_keys)) for module in built]


def distributions(lib):
    modules, loc, scale = lib.modules, numbers(5, 3), numbers(5, 3, seed=1).exp()
    value, mask = numbers(5, 3, seed=2).tanh(), torch.tensor([True, False, True]).expand(5, 3)
    normal, hot = modules.IndependentNormal(loc, scale), modules.OneHotCategorical(logits=loc)
    masked = modules.MaskedCategorical(logits=loc, mask=mask)
    masked_hot = modules.MaskedOneHotCategorical(loc, None, mask)
    return [
        modules.TanhNormal(loc, scale, low=-2.0, high=4.0).log_prob(value),
        modules.TanhNormal(loc, scale, tanh_loc=True).deterministic_sample,
        modules.TanhDelta(loc, low=-2.0, high=4.0).mode,
        [normal.log_prob(value), normal.entropy(), hot.mode, hot.log_prob(hot.mode), hot.entropy()],
        [masked.mode, masked.log_prob(masked.mode), masked.entropy()],
        [masked_hot.mode, masked_hot.log_prob(masked_hot.mode), masked_hot.sample((9,))[..., 1]],
    ]


def recurrent(lib, kind):
    module = filled(getattr(lib.modules, kind)(3, 4, num_layers=2, in_key="observation", out_key="features"))
    base = lib.envs.GymEnv("Pendulum-v1", max_episode_steps=3)
    env = lib.envs.TransformedEnv(base, lib.envs.InitTracker()).append_transform(
        module.make_tensordict_primer()
    )
    env.set_seed(0)
    head = TensorDictModule(lambda features: features[..., :1], ["features"], ["action"])
    with torch.no_grad():
        steps = env.rollout(7, lambda td: head(module(td)), break_when_any_done=False)
        with lib.modules.set_recurrent_mode(True):
            return steps.clone(), module(steps.clone())["features"], lib.modules.recurrent_mode()


def wrappers(lib):
    modules, spec = lib.modules, lib.data.Bounded(0, 0.1, (2,))

    def safe(inputs, outputs, in_keys, out_key, **options):
        return modules.SafeModule(filled(modules.MLP(inputs, outputs)), in_keys, [out_key], **options)

    trunk, head = (
        safe(3, 4, ["observation"], "hidden"),
        safe(4, 2, ["hidden"], "action", spec=spec, safe=True),
    )
    policy = modules.SafeSequential(trunk, head)
    apart = modules.ActorCriticWrapper(policy, safe(3, 1, ["observation"], "state_value"))
    joint = modules.ActorCriticOperator(trunk, head, safe(6, 1, ["hidden", "action"], "state_action_value"))
    built = [policy, apart, apart.get_policy_operator(), apart.get_value_operator(), apart.get_value_head()]
    sampler = modules.SafeProbabilisticModule(
        {"param": "hidden"}, ["action"], distribution_class=modules.TanhDelta
    )
    built += [modules.SafeProbabilisticTensorDictSequential(trunk, sampler)]
    built += [joint, joint.get_policy_operator(), joint.get_critic_operator()]
    for choice in (lib.data.OneHot(3), lib.data.Categorical(3)):
        network = filled(modules.MLP(3, (4, 3)))
        built += [modules.DistributionalQValueActor(network, torch.linspace(-1, 2, 4), spec=choice)]
    batch = TensorDict({"observation": numbers(5, 3)}, [5])
    with torch.no_grad():
        outputs = [
            (module(batch.clone()), list(module.out_keys), list(module.state_dict())) for module in built
        ]
    return outputs, policy.spec["action"].space.high, policy.spec["hidden"]


def value_networks(lib):
    modules, small = lib.modules, {"num_cells": 4, "depth": 1}
    dueling_mlp = modules.DuelingMlpDQNet if lib.__name__ == "rollick" else modules.models.DuelingMlpDQNet
    built = [
        (modules.DuelingCnnDQNet(3), [numbers(2, 2, 36, 36) / 99]),
        (modules.DuelingCnnDQNet((5, 3), (5, 1), {"num_cells": [2, 3, 4]}, small), [numbers(2, 36, 36)]),
        (dueling_mlp(3), [numbers(2, 4) / 99]),
        (
            dueling_mlp(3, 1, {"out_features": 6, **small}, {"layer_class": modules.NoisyLinear, **small}),
            [numbers(2, 4)],
        ),
        (modules.QMixer((3, 2), 4, 3, "cpu"), [numbers(2, 5, 3, 1), numbers(2, 5, 3, 2, seed=1)]),
        (modules.NoisyLazyLinear(3), [numbers(2, 4)]),
        (modules.VDNMixer(3, "cpu"), [numbers(2, 5, 3, 1)]),
    ]
    results = []
    for network, inputs in built:
        network(*inputs)  # for lazy layers
        results.append(
            (filled(network).double()(*[x.double() for x in inputs]).detach(), list(network.state_dict()))
        )
    return results


def teams_of_convolutions(lib):
    results = []
    for centralized, shared in itertools.product([False, True], repeat=2):
        network = lib.modules.MultiAgentConvNet(3, centralized, shared, in_features=2, num_cells=[4, 2])
        weights = list(network.parameters())
        if not shared:  # TorchRL stacks the agents' weights, and rollick has a network for each
            stacked = len(weights) == 4
            weights = [own[agent] for agent in range(3) for own in weights] if stacked else weights
        for number, weight in enumerate(weights):
            weight.data.copy_(numbers(*weight.shape, seed=number) / 3)
        results.append(network(numbers(2, 3, 2, 17, 17)).detach())
    return results


def noisy_layers(lib):
    results, kinds = [], lib.envs.ExplorationType
    for options in {}, {"use_exploration_type": False, "std_init": 0.1}, {"bias": False}:
        torch.manual_seed(0)
        layer = lib.modules.NoisyLinear(3, 2, **options)
        for training, kind in itertools.product([True, False], [None, kinds.RANDOM, kinds.DETERMINISTIC]):
            with lib.envs.set_exploration_type(kind):
                results.append(layer.train(training)(numbers(5, 3)).detach())
            layer.apply(lib.modules.reset_noise)
        results.append(layer.state_dict())
    return results


def renormalisation(lib):
    results = []
    # Later, TorchRL's correction grows past the running statistics.
    for smooth, warmup in (False, 2), (True, 3):
        layer = filled(lib.modules.BatchRenorm1d(3, momentum=0.1, warmup_steps=warmup, smooth=smooth))
        for step in range(5):
            inputs = (numbers(6, 3, seed=step) * 4 + 6).requires_grad_()
            outputs = layer.train(step < 4)(inputs)
            gradients = torch.autograd.grad(outputs.sin().sum(), [inputs, *layer.parameters()])
            results.append(
                (outputs.detach(), gradients, layer.running_mean.clone(), layer.running_var.clone())
            )
    return results, list(layer.state_dict())


def bounded_distributions(lib):
    loc, scale, value = numbers(5, 3) / 2, numbers(5, 3, seed=1).sigmoid() + 0.3, numbers(5, 3, seed=2).tanh()
    results = []
    for options in {}, {"low": -2.0, "high": 4.0, "tanh_loc": True}:
        cut = lib.modules.TruncatedNormal(loc, scale, **options)
        results += [cut.mode, cut.mean, cut.deterministic_sample, cut.variance, cut.entropy()]
        results += [cut.log_prob(value), cut.log_prob(value + 9), cut.rsample((2,))]
    point = lib.modules.Delta(loc)
    return results, point.rsample((2,)), point.mode, point.log_prob(loc), point.log_prob(value)


def primers(lib):
    modules, results = lib.modules, []
    memories = [
        kind(3, 4, in_key="observation", out_key="features")
        for kind in (modules.GRUModule, modules.LSTMModule)
    ]
    for count in 1, 2:
        primer = modules.get_primers_from_module(torch.nn.ModuleList(memories[:count]))
        first = lib.envs.TransformedEnv(lib.envs.GymEnv("Pendulum-v1"), primer).reset()
        results.append((type(primer).__name__, first.exclude("observation")))
    return results, modules.get_primers_from_module(torch.nn.Tanh(), warn=False)


def grouped_steps(lib):
    weights = [torch.nn.Parameter(numbers(3, seed=seed)) for seed in range(2)]
    first, second = torch.optim.Adam(weights[:1], lr=0.1), torch.optim.Adam(weights[1:], lr=0.3, eps=1.0)
    optimizer = lib.objectives.group_optimizers(first, None, second)
    for _ in range(3):
        optimizer.zero_grad()
        (weights[0] * weights[1]).sum().backward()
        optimizer.step()
    return [weight.detach() for weight in weights], type(optimizer).__name__


@pytest.mark.parametrize(
    "program",
    [
        networks,
        actors,
        distributions,
        wrappers,
        value_networks,
        teams_of_convolutions,
        noisy_layers,
        renormalisation,
        bounded_distributions,
        primers,
        grouped_steps,
    ],
)
def test_modules(assert_parity, program):
    assert_parity(program, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["GRUModule", "LSTMModule"])
def test_recurrent_modules(assert_parity, kind):
    assert_parity(recurrent, kind, atol=1e-5)
