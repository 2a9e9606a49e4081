"""Return estimators, each against the faster of TorchRL's loop and vectorised forms."""

import time
from functools import partial

from benchmarks.harness import DEVICE, ROLLICK, TORCHRL, Measure, Row, both

GAE = "generalized_advantage_estimate"
GAMMA, LAMBDA = 0.99, 0.95


def arguments(name, batch, steps, per_step_gamma=False):
    import torch

    generator = torch.Generator().manual_seed(0)
    value, next_value, reward = torch.randn(3, batch, steps, 1, generator=generator).to(DEVICE)
    done = (torch.rand(batch, steps, 1, generator=generator) < 0.1).to(DEVICE)
    gamma = torch.full_like(reward, GAMMA) if per_step_gamma else GAMMA
    given = {"gamma": gamma, "next_state_value": next_value, "reward": reward, "done": done}
    if "td0" not in name and "td1" not in name:
        given["lmbda"] = LAMBDA
    if GAE in name:
        given["state_value"] = value
    return given


def estimate(lib, name, *workload):
    import torch

    torch.backends.cudnn.allow_tf32 = False  # on a GPU, TorchRL's convolutions would fail the row's check
    return partial(getattr(lib.objectives.value.functional, name), **arguments(name, *workload))


def is_right(name, batch, steps, result):
    """Check the result against the equation that defines it, one step back from every step."""
    import torch

    given = arguments(name, batch, steps)
    live, next_value = ~given["done"], given["next_state_value"]
    result = result[0] if GAE in name else result
    later = result.roll(-1, 1) if GAE in name else result.roll(-1, 1) - next_value
    later[:, -1] = 0
    trace = 0 if "td0" in name else given.get("lmbda", 1)
    expected = given["reward"] + GAMMA * live * (next_value + trace * later) - given.get("state_value", 0)
    return result.shape == (batch, steps, 1) and torch.allclose(result, expected, atol=1e-3)


def row(title, name, batch, steps, per_step_gamma=False):
    workload = batch, steps, per_step_gamma
    loop = name.removeprefix("vec_")
    forms = {"torchrl": loop} if "td0" in name else {"torchrl:loop": loop, "torchrl:vec": f"vec_{loop}"}
    contenders = {"rollick": partial(estimate, ROLLICK, name, *workload)}
    contenders |= {peer: partial(estimate, TORCHRL, form, *workload) for peer, form in forms.items()}
    target = 1 if "td0" in name else 10
    return Row(
        title, contenders, {"torchrl": target}, check=partial(is_right, name, batch, steps), seconds=0.5
    )


def vtrace(lib):
    import torch

    log_pi, log_mu = -torch.rand(2, 32, 512, 1, generator=torch.Generator().manual_seed(1)).to(DEVICE)
    given = arguments(GAE, 32, 512)
    del given["lmbda"]
    return partial(
        lib.objectives.value.functional.vtrace_advantage_estimate, log_pi=log_pi, log_mu=log_mu, **given
    )


def is_finite(results):
    return all(result.shape == (32, 512, 1) and result.isfinite().all() for result in results)


def growth(with_gradients):
    """Return the time for a step at 10,000 steps, over that at 1,000."""

    def seconds_per_step(steps):
        call = estimate(ROLLICK, GAE, 32, steps)
        call.keywords["reward"].requires_grad_(with_gradients)
        times = []
        for _ in range(15):
            start = time.perf_counter()
            advantage, _ = call()
            if with_gradients:
                advantage.sum().backward()
            advantage[0, 0].item()  # waits for an accelerator
            times.append(time.perf_counter() - start)
        return sorted(times)[len(times) // 2] / steps

    return seconds_per_step(10_000) / seconds_per_step(1_000)


VALUES = [
    GAE,
    f"vec_{GAE}",
    "td0_return_estimate",
    "td1_return_estimate",
    "vec_td1_return_estimate",
    "td_lambda_return_estimate",
    "vec_td_lambda_return_estimate",
]
GAE_SPEED = [
    (GAE, False, 1),
    *[(f"vec_{GAE}", tensor, batch) for batch in (1, 32) for tensor in (True, False)],
]

ROWS = [
    *[
        row(f"values[{name}-{GAE in name or 'lambda' in name}-{GAE in name}]", name, 300, 500)
        for name in VALUES
    ],
    *[
        row(f"gae_speed[{name}-{tensor}-{batch}-512]", name, batch, 512, tensor)
        for name, tensor, batch in GAE_SPEED
    ],
    Row("values[vtrace_advantage_estimate]", both(vtrace), {"torchrl": 1}, check=is_finite, seconds=0.5),
    Measure("gae_growth", {"rollick": partial(growth, False)}, unit="×", at_most=1.5),
    Measure("gae_growth_with_gradients", {"rollick": partial(growth, True)}, unit="×", at_most=1.5),
]
