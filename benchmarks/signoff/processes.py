"""Processes in which any policy's true reward and spending, and the best within limits, are known."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, ndtri

LABELS = ("none", "mail", "call")


def chances_of(policy, rows, labels):
    acted = policy.act(rows, probabilities=True)
    return np.column_stack([acted[f"p_{label}"] for label in labels])


def bounds_of(limits):
    return {name: float(bound) for name, bound in (text.split("<=") for text in limits)}


def best_within(limits, best_priced):
    """By strong duality: the least, over prices, of the best priced value plus price * bound."""
    bounds = bounds_of(limits)

    def dual(roots):
        prices = dict(zip(bounds, roots**2, strict=True))
        return best_priced(prices) + sum(prices[name] * bounds[name] for name in bounds)

    return minimize(dual, np.ones(len(bounds)), method="Nelder-Mead").fun


@dataclass(frozen=True)
class OneStep:
    """Five normal features and an even logger. `none` adds nothing, and mail may drive users away."""

    effects: Callable
    """From the features to what each other action adds."""
    limits: tuple[str, ...]
    rows: int = 20_000
    costs: tuple[float, ...] = (0, 0.1)
    training: dict = field(default_factory=dict)

    @property
    def labels(self):
        return LABELS[: len(self.costs)]

    @property
    def reading(self):
        return {
            "action_cost": dict(zip(self.labels, self.costs, strict=True)),
            "outcomes": "unsubscribed",
        }

    def means(self, rows, rng):
        """The features, and the mean of each quantity for every row and action."""
        x = rng.normal(size=(5, rows))
        effects = np.column_stack([0 * x[0], *(each + 0 * x[0] for each in self.effects(x))])
        taken = {f"share:{name}": np.eye(len(self.labels))[k] for k, name in enumerate(self.labels)}
        means = {"effect": effects, "cost": np.array(self.costs), **taken}
        means["unsubscribed"] = 0.02 + 0.2 * expit(2 * x[1])[:, None] * taken["share:mail"]
        return {f"x{place}": each for place, each in enumerate(x)}, means

    def log(self, rng, rows=None):
        rows = rows or self.rows
        features, means = self.means(rows, rng)
        taken = np.arange(rows), rng.integers(len(self.labels), size=rows)
        return features | {
            "action": np.array(self.labels)[taken[1]],
            "propensity": np.full(rows, 1 / len(self.labels)),
            "reward": 0.5 * features["x2"] + means["effect"][taken] + rng.normal(size=rows),
            "unsubscribed": 1.0 * (rng.random(rows) < means["unsubscribed"][taken]),
        }

    def truth(self, policy):
        """Its gain over `none` as a share of the best within the limits, and each limit's use."""
        features, means = self.means(50_000, np.random.default_rng(99))
        chances, net = chances_of(policy, features, self.labels), means["effect"] - means["cost"]
        explore = self.training.get("explore", 0)

        def best_priced(prices):
            priced = net - sum(price * means[name] for name, price in prices.items())
            return ((1 - explore) * priced.max(axis=1) + explore * priced.mean(axis=1)).mean()

        used = [
            (chances * means[name]).sum(1).mean() / x for name, x in bounds_of(self.limits).items()
        ]
        return (chances * net).sum(axis=1).mean() / best_within(self.limits, best_priced), used


@dataclass(frozen=True)
class Fatigue:
    """Six days. A mail adds more for keen users and less for each earlier mail, which also annoys."""

    limits: tuple[str, ...]
    kinds: int
    """How many levels of keenness there are."""
    users: int = 4000
    training: dict = field(default_factory=lambda: {"gamma": 1.0})
    reading = {"action_cost": {"none": 0, "mail": 0.1}, "outcomes": "complaints"}  # noqa: RUF012
    days = 6

    def means(self, keen, mails, mailed):
        return {
            "reward": mailed * (1 + 0.6 * keen) * 0.8**mails - 0.05 * mails,
            "cost": 0.1 * mailed + 0 * keen,
            "share:mail": mailed / self.days + 0 * keen,
            "complaints": 0.05 * mails + 0.1 * mailed + 0 * keen,
        }

    @property
    def keenness(self):
        return ndtri((np.arange(self.kinds) + 0.5) / self.kinds)

    def log(self, rng, users=None):
        users = users or self.users
        mailed = rng.integers(2, size=(users, self.days))
        mails, keen = mailed.cumsum(axis=1) - mailed, rng.choice(self.keenness, (users, 1))
        means = self.means(keen, mails, mailed)
        columns = {
            "episode": np.arange(users)[:, None],
            "day": np.arange(self.days),
            "keen": keen,
            "mails": mails,
            "action": np.array(LABELS)[mailed],
            "propensity": 0.5,
            "reward": means["reward"] + rng.normal(size=mailed.shape),
            "complaints": rng.poisson(means["complaints"]),
        }
        return {name: np.broadcast_to(each, mailed.shape).ravel() for name, each in columns.items()}

    def _backwards(self, weights, choose):
        """The mean total of the weighted quantities, by dynamic programming."""
        keen, mails = np.meshgrid(self.keenness, np.arange(self.days + 1), indexing="ij")
        values = np.zeros(keen.shape)
        for day in reversed(range(self.days)):
            now = [
                sum(
                    weight * self.means(keen, mails, mailed)[name]
                    for name, weight in weights.items()
                )
                for mailed in (0, 1)
            ]
            rows = {"day": np.full(keen.size, day), "keen": keen.ravel(), "mails": mails.ravel()}
            values = choose(now[0] + values, now[1] + np.roll(values, -1, axis=1), rows)
        return values[:, 0].mean()

    def truth(self, policy):
        def as_policy(held, mailed, rows):
            chance = chances_of(policy, rows, ["mail"]).reshape(held.shape)
            return held + chance * (mailed - held)

        def best_priced(prices):
            weights = {name: -price for name, price in prices.items()}
            weights |= {"reward": 1, "cost": weights.get("cost", 0) - 1}
            return self._backwards(weights, lambda held, mailed, _: np.maximum(held, mailed))

        used = [
            self._backwards({name: 1}, as_policy) / x for name, x in bounds_of(self.limits).items()
        ]
        gain = self._backwards({"reward": 1, "cost": -1}, as_policy)
        return gain / best_within(self.limits, best_priced), used


def _sloped(x):
    return [0.6 + 0.5 * x[0]]


def _two_offers(x):
    return [0.5 + 0.4 * x[0], 1.0 + 0.6 * x[3]]


LIMITED = {
    "budget": OneStep(_sloped, ("cost<=0.03",)),
    "budget, three actions": OneStep(_two_offers, ("cost<=0.1",), costs=(0, 0.1, 0.4)),
    "share, equal effects": OneStep(lambda x: [0.5], ("share:mail<=0.2",)),
    "share, exploring": OneStep(_sloped, ("share:mail<=0.3",), training={"explore": 0.2}),
    "guardrail": OneStep(_sloped, ("unsubscribed<=0.05",), rows=50_000),
    "budget and share": OneStep(_two_offers, ("cost<=0.1", "share:call<=0.1"), costs=(0, 0.1, 0.4)),
    "budget, rules": OneStep(_sloped, ("cost<=0.03",), training={"algorithm": "rules"}),
    "episodes, budget": Fatigue(("cost<=0.2",), kinds=200),
    "episodes, share, few states": Fatigue(("share:mail<=0.3",), kinds=3),
    "episodes, delayed guardrail": Fatigue(("complaints<=0.5",), kinds=200),
}
