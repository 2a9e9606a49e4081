"""Each off-policy loss as its paper gives it, one row at a time. Networks are called on TensorDicts."""

import itertools
import math
from contextlib import contextmanager

import torch
from tensordict import TensorDictBase

from rollick._core.exploration import ExplorationType, set_exploration_type
from tests.objectives.off_policy.cases import NOISE, SUPPORT, UNIFORM

GAMMA = 0.99


class Reference:
    def __init__(self, loss, batch, options):
        self.loss, self.batch, self.options, self.keys = loss, batch, options, loss.tensor_keys
        self.after = batch["next"]
        self.reward = self.after[self.keys.reward].squeeze(-1)
        self.is_real = batch.get(("collector", "mask"), torch.ones(batch.shape, dtype=torch.bool))
        self.rows = list(itertools.product(*map(range, self.reward.shape)))

    def call(self, name, inputs, method=None, member=None, frozen=False):
        module = getattr(self.loss, f"{name.removeprefix('target_')}_network")
        params = getattr(self.loss, f"{name}_network_params")
        params = params.apply(lambda p: (p if member is None else p[member]).clone(), batch_size=[])
        with (
            torch.nn.utils.stateless._reparametrize_module(
                module, dict((params.detach() if frozen else params).flatten_keys(".").items())
            ),
            set_exploration_type(ExplorationType.DETERMINISTIC),
        ):
            return (getattr(module, method) if method else module)(inputs.clone(False))

    def q(self, name, inputs, action=None, frozen=False, key=None):
        """Return a list with each critic's values."""
        inputs = inputs if action is None else inputs.clone(False).set(self.keys.action, action)
        size = getattr(self.loss, f"{name}_network_params").batch_size
        outputs = [
            self.call(name, inputs, None, member, frozen) for member in (range(size[0]) if size else [None])
        ]
        return [output[key or self.keys.state_action_value].squeeze(-1) for output in outputs]

    def v(self, name, inputs):
        return self.call(name, inputs)[self.keys.value].squeeze(-1)

    def sample(self, name, inputs):
        distribution = self.call(name, inputs, "get_dist")
        draw = distribution.rsample()
        action = draw["action"] if isinstance(draw, TensorDictBase) else draw
        return action, self.log_prob(distribution, action)

    def log_prob(self, distribution, action):
        if isinstance(action, TensorDictBase):
            return sum(head.log_prob(action[key[-1]]) for key, head in distribution.dists.items())
        return distribution.log_prob(action)

    def target(self, row, next_value):
        step = row[: self.batch.ndim]
        if self.after["terminated"][step]:
            return self.reward[row]
        steps = int(self.batch["steps_to_next_obs"][step]) if "steps_to_next_obs" in self.batch else 1
        return self.reward[row] + GAMMA**steps * next_value.detach()

    def distance(self, value, target):
        gap = (value - target).abs()
        if self.loss.loss_function == "smooth_l1":
            return gap * gap / 2 if gap < 1 else gap - 0.5
        return gap * gap if self.loss.loss_function == "l2" else gap

    def bellman(self, values, next_value):
        """Return the function from a row to its distance from the target, summed over the critics."""
        return lambda i: sum(self.distance(q[i], self.target(i, next_value(i))) for q in values)

    def reduce(self, of_row, repeats=1):
        total, count = 0, 0
        for row in self.rows:
            step = row[: self.batch.ndim]
            if self.is_real[step]:
                weight = self.batch["priority_weight"][step] if "priority_weight" in self.batch else 1
                total, count = total + weight * of_row(row), count + weight * repeats
        return total if self.options.get("reduction") == "sum" else total / count

    def dqn(self):
        values = self.call("value", self.batch)[self.keys.action_value]
        later = self.call("target_value", self.after)[self.keys.action_value]
        chooser = (
            self.call("value", self.after)[self.keys.action_value]
            if self.options.get("double_dqn")
            else later
        )
        action = self.batch[self.keys.action]
        taken = {i: values[i][action[i].argmax()] for i in self.rows}
        return {"loss": self.reduce(self.bellman([taken], lambda i: later[i][chooser[i].argmax()]))}

    def discrete_cql(self):
        values, action = self.call("value", self.batch)[self.keys.action_value], self.batch[self.keys.action]
        return {
            "loss_qvalue": self.dqn()["loss"] / 2,
            "loss_cql": self.reduce(lambda i: values[i].exp().sum().log() - values[i][action[i].argmax()]),
        }

    def c51(self):
        key, support = self.keys.action_value, torch.tensor(SUPPORT, dtype=torch.float64)
        logp, action = self.call("value", self.batch)[key], self.batch[self.keys.action]
        chooser, later = [
            self.call(name, self.after)[key].detach().exp() for name in ("value", "target_value")
        ]

        def cross_entropy(i):
            best, shares = (support @ chooser[i]).argmax(), [0.0] * len(support)
            for atom, probability in zip(support, later[i][:, best], strict=True):
                place = (self.target(i, atom).clamp(-3, 3) + 3) / 2
                for j in range(len(support)):
                    shares[j] += probability * max(0, 1 - abs(place - j))
            return -sum(share * logp[i][j, action[i].argmax()] for j, share in enumerate(shares))

        return {"loss": self.reduce(cross_entropy)}

    def qmix(self):
        def mixed(name, steps, values):
            inputs = steps.clone(False).set(self.keys.local_value, values)
            return self.call(name, inputs)[self.keys.global_value].squeeze(-1)

        values = self.call("local_value", self.batch)[self.keys.action_value]
        later = self.call("target_local_value", self.after)[self.keys.action_value]
        team = mixed("mixer", self.batch, (values * self.batch[self.keys.action]).sum(-1, keepdim=True))
        best = mixed("target_mixer", self.after, later.amax(-1, keepdim=True))
        return {"loss": self.reduce(self.bellman([team], lambda i: best[i]))}

    def taken(self, values):
        return [(q * self.batch[self.keys.action]).sum(-1) for q in values]

    def discrete_sac(self):
        alpha, key = self.options.get("alpha_init", 1.0), self.keys.action_value
        probs, next_probs = [
            self.call("actor", steps, "get_dist").probs for steps in (self.batch, self.after)
        ]
        values, later = self.q("qvalue", self.batch, key=key), self.q("target_qvalue", self.after, key=key)
        entropy = self.options.get("target_entropy_weight", 0.98) * math.log(2)

        def soft_value(values, probs, i):
            return sum(
                p * (lowest(values, (*i, a)).detach() - alpha * p.log()) for a, p in enumerate(probs[i])
            )

        return {
            "loss_actor": self.reduce(lambda i: -soft_value(values, probs, i)),
            "loss_alpha": self.reduce(
                lambda i: -self.loss.log_alpha * (probs[i] @ probs[i].log() + entropy).detach()
            ),
            "loss_qvalue": self.reduce(
                self.bellman(self.taken(values), lambda i: soft_value(later, next_probs, i))
            ),
        }

    def discrete_iql(self):
        return self.iql(self.taken)

    def ddpg(self):
        (own,) = self.q("value", self.batch, self.call("actor", self.batch)[self.keys.action], frozen=True)
        (later,) = self.q("target_value", self.after, self.call("target_actor", self.after)[self.keys.action])
        return {
            "loss_actor": self.reduce(lambda i: -own[i]),
            "loss_value": self.reduce(self.bellman(self.q("value", self.batch), lambda i: later[i])),
        }

    def td3(self):
        own = self.q("qvalue", self.batch, self.call("actor", self.batch)[self.keys.action], frozen=True)
        noise = min(NOISE * self.options.get("policy_noise", 0.2), 0.5)
        action = (self.call("target_actor", self.after)[self.keys.action] + noise).clamp(-1, 1)
        later = self.q("target_qvalue", self.after, action)
        return {
            "loss_actor": self.reduce(lambda i: -own[0][i]),
            "loss_qvalue": self.reduce(
                self.bellman(self.q("qvalue", self.batch), lambda i: lowest(later, i))
            ),
        }

    def td3bc(self):
        action = self.call("actor", self.batch)[self.keys.action]
        own = self.q("qvalue", self.batch, action, frozen=True)[0]
        weight = self.options.get("alpha", 2.5) / own[self.is_real].abs().mean().detach()
        error = action - self.batch[self.keys.action]
        error = torch.cat(list(error.values()), -1) if isinstance(error, TensorDictBase) else error
        return self.td3() | {"loss_actor": self.reduce(lambda i: (error[i] ** 2).mean() - weight * own[i])}

    def soft_parts(self):
        self.alpha = self.options.get("alpha_init", 1.0)
        self.action, self.logp = self.sample("actor", self.batch)
        self.own = self.q("qvalue", self.batch, self.action, frozen=True)
        next_action, self.next_logp = self.sample("target_actor", self.after)
        self.later = self.q("target_qvalue", self.after, next_action)
        self.values = self.q("qvalue", self.batch)

    def soft_value(self, i):
        return lowest(self.later, i) - self.alpha * self.next_logp[i]

    def sac(self):
        self.soft_parts()
        return {
            "loss_actor": self.reduce(lambda i: self.alpha * self.logp[i] - lowest(self.own, i)),
            "loss_alpha": self.reduce(lambda i: -self.loss.log_alpha * (self.logp[i].detach() - 2)),
            "loss_qvalue": self.reduce(self.bellman(self.values, self.soft_value)),
        }

    def sac_v1(self):
        terms = self.sac()
        value, later = self.v("value", self.batch), self.v("target_value", self.after)
        own = self.q("target_qvalue", self.batch, self.action)
        return terms | {
            "loss_qvalue": self.reduce(self.bellman(self.values, lambda i: later[i])) / len(self.values),
            "loss_value": self.reduce(
                lambda i: self.distance(value[i], (lowest(own, i) - self.alpha * self.logp[i]).detach())
            ),
        }

    def tqc(self):
        self.soft_parts()
        dropped = len(self.later) * self.options.get("top_quantiles_to_drop_per_net", 2)

        def quantile_loss(i):
            pooled = sorted(z for q in self.later for z in q[i])
            targets = [
                self.target(i, z - self.alpha * self.next_logp[i]) for z in pooled[: len(pooled) - dropped]
            ]
            total = 0
            for q, m, target in itertools.product(self.values, range(3), targets):
                total += abs((m + 0.5) / 3 - float(target < q[i][m])) * self.distance(q[i][m], target)
            return total / (3 * len(targets))

        own = sum(q.mean(-1) for q in self.own) / len(self.own)
        return {
            "loss_actor": self.reduce(lambda i: self.alpha * self.logp[i] - own[i]),
            "loss_alpha": self.reduce(lambda i: -self.loss.log_alpha * (self.logp[i].detach() - 2)),
            "loss_qvalue": self.reduce(quantile_loss),
        }

    def crossq(self):
        """The actor's term is that of running statistics which no batch has moved."""
        self.alpha = self.options.get("alpha_init", 1.0)
        next_action, self.next_logp = self.sample("actor", self.after)
        after = self.after.clone(False).set(self.keys.action, next_action.detach())
        both = torch.cat(
            [steps.select(*self.loss.qvalue_network.in_keys).reshape(-1) for steps in (self.batch, after)]
        )
        values, self.later = zip(
            *[q.view(2, *self.reward.shape) for q in self.q("qvalue", both)], strict=True
        )
        action, logp = self.sample("actor", self.batch)
        with evaluating(self.loss.qvalue_network):
            own = self.q("qvalue", self.batch, action, frozen=True)
        return {
            "loss_actor": self.reduce(lambda i: self.alpha * logp[i] - lowest(own, i)),
            "loss_alpha": self.reduce(lambda i: -self.loss.log_alpha * (logp[i].detach() - 2)),
            "loss_qvalue": self.reduce(self.bellman(values, self.soft_value)),
        }

    def redq(self):
        self.soft_parts()
        self.later, count = self.later[-2:], len(self.values)
        alpha = self.loss.log_alpha.exp()
        return {
            "loss_actor": self.reduce(
                lambda i: sum(self.alpha * self.logp[i] - q[i] for q in self.own), count
            ),
            "loss_alpha": self.reduce(lambda i: -alpha * (self.logp[i] + self.next_logp[i] - 4).detach(), 2),
            "loss_qvalue": self.reduce(self.bellman(self.values, self.soft_value), count),
        }

    def cql(self):
        terms, options = self.sac(), self.options
        if options.get("deterministic_backup", True) or options.get("max_q_backup"):
            terms["loss_qvalue"] = self.reduce(self.bellman(self.values, lambda i: lowest(self.later, i)))
        data_logp = self.log_prob(self.call("actor", self.batch, "get_dist"), self.batch[self.keys.action])
        terms["loss_actor_bc"] = self.reduce(lambda i: self.alpha * self.logp[i] - data_logp[i])
        uniform = (self.action.detach() * 0 + 2 * UNIFORM - 1, torch.full_like(self.logp, math.log(0.25)))
        draws = [uniform, self.sample("actor", self.after), (self.action, self.logp)]
        scored = [(self.q("qvalue", self.batch, action.detach()), logp.detach()) for action, logp in draws]
        heat, copies = options.get("temperature", 1.0), options.get("num_random", 10)

        def gap(i):
            sums = [sum(copies * ((q[k][i] - logp[i]) / heat).exp() for q, logp in scored) for k in range(2)]
            return options.get("min_q_weight", 1.0) * sum(
                heat * sums[k].log() - self.values[k][i] for k in range(2)
            )

        terms["loss_cql"] = self.reduce(gap)
        if options.get("with_lagrange"):
            weight, threshold = self.loss.log_alpha_prime.exp(), options["lagrange_thresh"]
            terms["loss_cql"] = self.reduce(lambda i: weight.detach() * (gap(i) - 2 * threshold))
            terms["loss_alpha_prime"] = self.reduce(lambda i: -weight * (gap(i).detach() / 2 - threshold))
        return terms

    def iql(self, taken=list):
        value, later = self.v("value", self.batch), self.v("value", self.after)
        data = taken(self.q("target_qvalue", self.batch))
        logp = self.log_prob(self.call("actor", self.batch, "get_dist"), self.batch[self.keys.action])
        gap = {i: lowest(data, i) - value[i] for i in self.rows}
        beta, tau = self.options.get("temperature", 1.0), self.options.get("expectile", 0.5)
        return {
            "loss_actor": self.reduce(lambda i: -min(math.exp(beta * gap[i].item()), 100) * logp[i]),
            "loss_qvalue": self.reduce(self.bellman(taken(self.q("qvalue", self.batch)), lambda i: later[i])),
            "loss_value": self.reduce(lambda i: abs(tau - float(gap[i] < 0)) * gap[i] ** 2),
        }


@contextmanager
def evaluating(module):
    module.eval()
    yield
    module.train()


def lowest(values, row):
    return min(q[row] for q in values)
