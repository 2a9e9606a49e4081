"""The estimators as plain loops over ``[time, ...]``, written from their definitions."""

import torch


def bootstrap(next_value, terminated):
    return torch.where(terminated, 0.0, next_value)


def lambda_returns(gamma, lmbda, next_value, reward, done, terminated):
    returns = []
    for t in reversed(range(len(reward))):
        ahead = next_value[t]
        if returns:
            ahead = torch.where(done[t], ahead, (1 - lmbda[t]) * ahead + lmbda[t] * returns[0])
        returns.insert(0, reward[t] + gamma[t] * bootstrap(ahead, terminated[t]))
    return torch.stack(returns)


def advantages(gamma, lmbda, value, next_value, reward, done, terminated):
    """Each advantage is the weighted sum of the TD errors in the rest of its episode."""
    errors = reward + gamma * bootstrap(next_value, terminated) - value
    sums = []
    for start in range(len(reward)):
        total, weight = 0.0, 1.0
        for t in range(start, len(reward)):
            total = total + weight * errors[t]
            weight = weight * gamma[t] * lmbda[t] * ~done[t]
        sums.append(total)
    return torch.stack(sums)
