"""Each loss on one batch: forward, and with backward, eager and compiled."""

import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor
from tensordict.nn import TensorDictModule as Module
from tensordict.nn import TensorDictSequential as Chain

from benchmarks.harness import DEVICE, LEVEL, GeometricMean, Row, both

OBSERVATION, ACTION, WIDTH, FEATURES, BATCH, STEPS = 8, 4, 128, 64, 128, 10
ON_POLICY = {"a2c": "A2CLoss", "ppo": "ClipPPOLoss", "reinforce": "ReinforceLoss", "klpen": "KLPENPPOLoss"}
NAMES = ["dqn", "ddpg", "sac", "redq", "redq_deprec", "td3", "cql", "a2c", "ppo", "reinforce", "iql"]
"""The losses in TorchRL's own benchmarks."""
DISCRETE = ["discrete_sac", "discrete_cql", "discrete_iql", "distributional_dqn", "qmix"]
OTHERS = [*DISCRETE, "tqc", "crossq", "td3bc", "bc", "klpen"]
AGENTS, ATOMS, QUANTILES = 3, 51, 25


def make_batch(name):
    size = (BATCH, STEPS) if name in (*ON_POLICY, "iql") else (BATCH,)
    action = torch.rand(*size, ACTION) * 1.8 - 0.9
    if name in ("dqn", *DISCRETE):
        action = torch.nn.functional.one_hot(action.argmax(-1), ACTION)
    after = {
        "observation": torch.randn(*size, OBSERVATION),
        "reward": torch.randn(*size, 1),
        "done": torch.zeros(*size, 1, dtype=torch.bool),
        "terminated": torch.zeros(*size, 1, dtype=torch.bool),
    }
    steps = {"observation": torch.randn(*size, OBSERVATION), "action": action, "next": after}
    if name == "qmix":
        team = {
            "observation": torch.randn(*size, AGENTS, OBSERVATION),
            "action": torch.stack([action] * AGENTS, 1),
        }
        steps["agents"], after["agents"] = team, {"observation": torch.randn(*size, AGENTS, OBSERVATION)}
    return TensorDict(steps, size, device=DEVICE)


def make_discrete_loss(lib, name, mlp):
    modules, objectives, one_hot = lib.modules, lib.objectives, {"action_space": "one-hot"}
    if name == "distributional_dqn":
        support = torch.linspace(-10, 10, ATOMS, device=DEVICE)
        network = modules.DistributionalQValueActor(mlp(OBSERVATION, (ATOMS, ACTION), 3), support, **one_hot)
        return objectives.DistributionalDQNLoss(network, gamma=0.99)
    if name == "qmix":
        keys = [("agents", key) for key in ("action", "action_value", "chosen_action_value")]
        values = Module(mlp(OBSERVATION, ACTION, 3), [("agents", "observation")], keys[1:2])
        greedy = modules.QValueModule(action_value_key=keys[1], out_keys=keys, **one_hot)
        mixer = modules.QMixer((OBSERVATION,), 32, AGENTS, DEVICE)
        mixer = Module(mixer, [keys[2], "observation"], ["chosen_action_value"])
        return objectives.QMixerLoss(Chain(values, greedy), mixer, **one_hot)
    if name in ("dqn", "discrete_cql"):
        network = modules.QValueActor(mlp(OBSERVATION, ACTION, 3), **one_hot)
        return (objectives.DQNLoss if name == "dqn" else objectives.DiscreteCQLLoss)(network, **one_hot)

    def network(outputs, key):
        return Module(mlp(OBSERVATION, outputs, 3), ["observation"], [key])

    actor = modules.ProbabilisticActor(
        network(ACTION, "logits"), ["logits"], distribution_class=modules.OneHotCategorical
    )
    if name == "discrete_sac":
        return objectives.DiscreteSACLoss(
            actor, network(ACTION, "action_value"), num_actions=ACTION, **one_hot
        )
    return objectives.DiscreteIQLLoss(
        actor, network(ACTION, "state_action_value"), network(1, "state_value"), **one_hot
    )


def make_loss(lib, name, batch):
    modules, objectives = lib.modules, lib.objectives

    norm = (
        {"norm_class": modules.BatchRenorm1d, "norm_kwargs": {"num_features": WIDTH}}
        if name == "crossq"
        else {}
    )

    def mlp(inputs, outputs, depth):
        return modules.MLP(inputs, outputs, depth=depth, num_cells=WIDTH, device=DEVICE, **norm)

    if name in ("dqn", *DISCRETE):
        return make_discrete_loss(lib, name, mlp)
    spec = lib.data.Bounded(-1.0, 1.0, (ACTION,), device=DEVICE)
    trunk = Module(mlp(OBSERVATION, FEATURES, 3), ["observation"], ["hidden"])
    q_head = mlp(FEATURES + ACTION, QUANTILES if name == "tqc" else 1, 2)
    q_network = Chain(trunk, Module(q_head, ["hidden", "action"], ["state_action_value"]))
    if name in ("ddpg", "td3", "td3bc"):
        actor = Chain(trunk, Module(mlp(FEATURES, ACTION, 2), ["hidden"], ["action"]))
        if name == "ddpg":
            return objectives.DDPGLoss(actor, q_network)
        return (objectives.TD3Loss if name == "td3" else objectives.TD3BCLoss)(
            actor, q_network, action_spec=spec
        )
    head = torch.nn.Sequential(mlp(FEATURES, 2 * ACTION, 2), NormalParamExtractor())
    actor = modules.ProbabilisticActor(
        Chain(trunk, Module(head, ["hidden"], ["loc", "scale"])),
        in_keys=["loc", "scale"],
        distribution_class=modules.TanhNormal,
        return_log_prob=True,
    )
    v_network = Chain(trunk, Module(mlp(FEATURES, 1, 2), ["hidden"], ["state_value"]))
    if name == "bc":
        return objectives.BCLoss(actor)
    if name == "iql":
        return objectives.IQLLoss(actor, q_network, v_network)
    if name in ON_POLICY:
        with torch.no_grad():
            batch["action_log_prob"] = actor.get_dist(batch.copy()).log_prob(batch["action"])
            estimates = objectives.value.GAE(gamma=0.99, lmbda=0.95, value_network=v_network)(batch.clone())
            if name == "klpen":
                batch.update(actor(batch.select("observation")).select("loc", "scale"))
        batch.update(estimates.select("advantage", "value_target"))
        return getattr(objectives, ON_POLICY[name])(actor, v_network)
    if name == "redq_deprec" and lib.__name__ == "torchrl":
        from torchrl.objectives.deprecated import REDQLoss_deprecated

        return REDQLoss_deprecated(actor, q_network, action_spec=spec)
    kind = {"sac": "SACLoss", "cql": "CQLLoss", "tqc": "TQCLoss", "crossq": "CrossQLoss"}.get(
        name, "REDQLoss"
    )
    return getattr(objectives, kind)(actor, q_network, action_spec=spec)


def compiled(lib, loss, batch, mode):
    options = {} if mode is True else {"mode": mode}
    torch.compiler.reset()
    function = torch.compile(loss, fullgraph=True, **options)
    try:
        function(batch)
    except torch._dynamo.exc.TorchDynamoException:
        # A graph break fails our row. The peer may have them, and is then timed with them.
        if lib.__name__ == "rollick":
            raise
        function = torch.compile(loss, **options)
    return function


def loss_speed(lib, name, mode, backward):
    torch.manual_seed(0)
    batch = make_batch(name)
    loss = make_loss(lib, name, batch)
    parameters = list(loss.parameters())
    loss(batch.copy())
    function = compiled(lib, loss, batch.copy(), mode) if mode else loss

    def call():
        # A copy, since a loss adds entries to its batch.
        terms = [value for key, value in function(batch.copy()).items() if key.startswith("loss")]
        if backward:
            for parameter in parameters:
                parameter.grad = None
            sum(terms).backward()
        if batch.is_cuda:
            torch.cuda.synchronize()
        return terms, parameters if backward else []

    return call


def is_sound(result):
    terms, parameters = result
    trained = all(parameter.grad is not None and parameter.grad.isfinite().all() for parameter in parameters)
    return bool(terms) and trained and all(term.shape == () and term.isfinite() for term in terms)


def rows(mode, target, names=NAMES, **options):
    return [
        Row(
            f"{name}_speed[{mode}-{backward}]",
            both(loss_speed, name, mode, backward),
            {"torchrl": target},
            check=is_sound,
            **options,
        )
        for name in names
        for backward in (None, "backward")
    ]


ROWS = [
    *rows(False, 1),
    GeometricMean("loss_mean", [f"{name}_speed[False-*" for name in NAMES], "torchrl", 1.8),
    *rows(False, 1, OTHERS),
    *rows(True, LEVEL, suite="compiled", timeout=1200),
    *rows("reduce-overhead", LEVEL, suite="compiled", timeout=1200),
]
