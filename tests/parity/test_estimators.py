import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn


def functions(lib):
    F = lib.objectives.value.functional
    results = {}
    for shape, time_dim in ((3, 20, 1), -2), ((2, 3, 7, 2), -2), ((9, 4, 1), 0):
        value, next_value, reward = torch.randn(3, *shape)
        done = torch.rand(shape) < 0.2
        steps = next_value, reward, done, done & (torch.rand(shape) < 0.5)
        for name, gamma in ("scalar", 0.9), ("per step", torch.rand(shape)):
            results[f"{shape} {name}"] = [
                F.generalized_advantage_estimate(gamma, 0.8, value, *steps, time_dim=time_dim),
                F.td_lambda_return_estimate(gamma, 0.8, *steps, time_dim=time_dim),
                F.td1_return_estimate(gamma, *steps, time_dim=time_dim),
                F.td0_return_estimate(gamma, next_value, reward, steps[-1]),
                F.td0_advantage_estimate(gamma, value, *steps),
                F.td1_advantage_estimate(gamma, value, *steps, time_dim=time_dim),
                F.td_lambda_advantage_estimate(gamma, 0.8, value, *steps, time_dim=time_dim),
            ]
        results[f"{shape} vectorised"] = [
            F.vec_generalized_advantage_estimate(0.9, 0.8, value, *steps, time_dim=time_dim),
            F.vec_td_lambda_return_estimate(0.9, 0.8, *steps, time_dim=time_dim),
            F.vec_td1_return_estimate(0.9, *steps[:-1], time_dim=time_dim),
            F.reward2go(reward, done, 0.9, time_dim=time_dim),
        ]
    return results


def modules(lib):
    value = lib.objectives.value
    critic = TensorDictModule(nn.Linear(3, 1), ["observation"], ["state_value"])
    done = torch.rand(2, 9, 1) < 0.3
    terminated = done & (torch.rand(2, 9, 1) < 0.5)
    after = {"observation": torch.randn(2, 9, 3), "reward": torch.randn(2, 9, 1), "done": done}
    after |= {"terminated": terminated, "truncated": done & ~terminated}
    data = TensorDict({"observation": torch.randn(2, 9, 3), "next": after}, [2, 9], names=[None, "time"])
    n_step = data.clone().set("steps_to_next_obs", torch.randint(1, 4, (2, 9)))
    shared = {"gamma": 0.9, "value_network": critic}
    estimators = [
        value.GAE(lmbda=0.8, **shared),
        value.GAE(lmbda=0.8, average_gae=True, **shared),
        value.GAE(lmbda=0.8, auto_reset_env=True, **shared),
        value.TD0Estimator(**shared),
        value.TD0Estimator(average_rewards=True, **shared),
        value.TD1Estimator(**shared),
        value.TDLambdaEstimator(lmbda=0.8, **shared),
    ]
    estimators[1].set_keys(advantage="gain")
    results = [estimator(batch.clone()) for estimator in estimators for batch in (data, n_step)]
    return results, [(estimator.in_keys, estimator.out_keys) for estimator in estimators]


def test_functions(assert_parity):
    assert_parity(functions, atol=1e-5)


def test_modules(assert_parity):
    assert_parity(modules, atol=1e-5)
