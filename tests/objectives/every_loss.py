"""Each built-in loss, with real distributions and a batch that suits it."""

import torch
from tensordict.nn import TensorDictModule as Module
from tensordict.nn import TensorDictSequential as Chain
from torch import nn

from rollick import objectives
from rollick.modules import (
    MLP,
    DistributionalQValueActor,
    GRUModule,
    NormalParamExtractor,
    OneHotCategorical,
    ProbabilisticActor,
    QMixer,
    QValueModule,
    TanhNormal,
)
from tests.objectives.off_policy.cases import ALGORITHMS, SUPPORT, make_batch

ON_POLICY = {
    "ppo": "ClipPPOLoss",
    "unclipped": "PPOLoss",
    "a2c": "A2CLoss",
    "reinforce": "ReinforceLoss",
    "klpen": "KLPENPPOLoss",
}
CLASSES = {
    **ON_POLICY,
    "c51": "DistributionalDQNLoss",
    "crossq": "CrossQLoss",
    "discrete_cql": "DiscreteCQLLoss",
    "discrete_iql": "DiscreteIQLLoss",
    "discrete_sac": "DiscreteSACLoss",
    "qmix": "QMixerLoss",
}
"""Those that are not called by their names in capitals."""
PLAIN = [*ALGORITHMS, "bc", *ON_POLICY]
NAMES = [*PLAIN, "recurrent dqn", "recurrent sac", "recurrent ppo", "recurrent tqc", "recurrent qmix"]


def networks(name, observation="observation"):
    """Return the networks that a loss takes, in the order of its arguments."""
    *recurrent, name = name.split()

    def network(inputs, outputs, in_keys, out_keys, *last):
        features = f"{out_keys[0]}_features" if recurrent else observation
        layers = (
            nn.Sequential(MLP(inputs, outputs, num_cells=[5]), *last)
            if last
            else MLP(inputs, outputs, num_cells=[5])
        )
        head = Module(layers, [features, *in_keys], out_keys)
        if not recurrent:
            return head
        state = f"{out_keys[0]}_memory"
        return Chain(
            GRUModule(3, 3, in_keys=[observation, state], out_keys=[features, ("next", state)]), head
        )

    v_network = network(3, 1, [], ["state_value"])
    if name == "c51":
        logits = network(3, 8, [], ["action_value"], nn.Unflatten(-1, (4, 2)))
        return [DistributionalQValueActor(logits, torch.tensor(SUPPORT), action_space="one_hot")]
    if name == "qmix":
        values = network(3, 6, [], ["action_value"], nn.Unflatten(-1, (3, 2)))
        mixer = Module(QMixer((3,), 4, 3), ["chosen_action_value", observation], ["team_value"])
        return [Chain(values, QValueModule("one_hot")), mixer]
    if name in ("discrete_sac", "discrete_iql"):
        actor = ProbabilisticActor(
            network(3, 2, [], ["logits"]), ["logits"], distribution_class=OneHotCategorical
        )
        if name == "discrete_sac":
            return [actor, network(3, 2, [], ["action_value"])]
        return [actor, network(3, 2, [], ["state_action_value"]), v_network]
    if name in ("dqn", "discrete_cql"):
        return [Chain(network(3, 2, [], ["action_value"]), QValueModule("one_hot"))]
    q_network = network(5, 3 if name == "tqc" else 1, ["action"], ["state_action_value"])
    if name in ("ddpg", "td3", "td3bc"):
        return [network(3, 2, [], ["action"]), q_network]
    actor = ProbabilisticActor(
        network(3, 4, [], ["loc", "scale"], NormalParamExtractor()),
        ["loc", "scale"],
        distribution_class=TanhNormal,
        distribution_kwargs={"low": torch.tensor([-1.0, -2.0]), "high": torch.tensor([1.0, 3.0])},
        return_log_prob=True,
    )
    if name == "bc":
        return [actor]
    if name in ON_POLICY:
        return [actor, v_network]
    return [actor, q_network, v_network] if name in ("sac_v1", "iql") else [actor, q_network]


def loss_of(name, networks, **options):
    name = name.split()[-1]
    defaults = {
        "dqn": {"double_dqn": True},
        "td3": {"bounds": (-1, 1)},
        "td3bc": {"bounds": (-1, 1)},
        "c51": {"gamma": 0.9},
        "tqc": {"num_qvalue_nets": 2},
        "redq": {"num_qvalue_nets": 3},
        "cql": {"num_random": 2, "with_lagrange": True},
        "ppo": {"normalize_advantage": True},
    }
    kind = CLASSES.get(name) or f"{name.removesuffix('_v1').upper()}Loss"
    loss = getattr(objectives, kind)(*networks, **defaults.get(name, {}) | options)
    if name == "qmix":
        loss.set_keys(action="action", action_value="action_value")
        loss.set_keys(local_value="chosen_action_value", global_value="team_value")
    # In training mode, each call of this one changes beta.
    return loss.eval() if name == "klpen" else loss


def batch_of(name):
    *recurrent, name = name.split()
    batch = make_batch(name, size=(2, 4) if recurrent else (8,))
    if name in ON_POLICY:
        batch["action_log_prob"] = 0.1 * torch.randn(batch.shape) - 2
    if name == "klpen":
        batch.update({"loc": torch.randn(8, 2), "scale": torch.rand(8, 2) + 0.5})
    if recurrent:
        batch["is_init"] = batch["next", "done"].roll(1, 1)
        batch["next", "is_init"] = torch.zeros_like(batch["is_init"])
    return batch


def loss_and_batch(name, **options):
    return loss_of(name, networks(name), **options), batch_of(name)
