"""Episodes as the matrices that learners fit."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from backtrail.coding import CATEGORIES, NUMBERS, Coding
from backtrail.episodes import Allowed, Column, Episodes
from backtrail.episodes.hashing import mix, unit_interval
from backtrail.learners.states import States
from backtrail.regression import AdditiveModel, Lookup, design, fit_classifier, indicators

FOLDS = 3
MOST_INDICATORS = 32
MOST_PERSONALISED = 100
"""Beyond the commonest labels, each has one value for all rows."""
_DOSES = 65
_LOGGER_ROWS = 30_000
_FEWEST_USERS = 15
_LABEL_GROUPS, _DOSE_GROUPS = 32, 8


@dataclass(frozen=True, eq=False)
class CodedRows:
    """The decisions of one policy. What describes a state has an entry for each observation."""

    episodes: Episodes
    coding: Coding
    seed: int = 0

    def __len__(self) -> int:
        return self.episodes.rows

    @cached_property
    def _coded(self) -> dict[str, Column]:
        return self.coding.encode_observations(self.episodes)

    @property
    def numbers(self) -> Column:
        return self._coded[NUMBERS]

    @property
    def categories(self) -> Column:
        return self._coded.get(CATEGORIES, np.zeros((len(self.numbers), 0), np.int32))

    @property
    def inputs(self) -> dict[str, Column]:
        return {NUMBERS: self.numbers, CATEGORIES: self.categories}

    @cached_property
    def lookups(self) -> tuple[Lookup, ...]:
        return indicators(self.categories, MOST_INDICATORS)

    @cached_property
    def large_categories(self) -> list[int]:
        """Those with more levels than have indicators."""
        levels = [len(np.unique(codes)) for codes in self.categories.T]
        return [place for place, count in enumerate(levels) if count > MOST_INDICATORS]

    @cached_property
    def x(self) -> Column:
        """The numbers, and indicators of the commonest levels."""
        return design(self.numbers, self.categories, self.lookups)

    @cached_property
    def x_and_context(self) -> Column:
        """`x`, and what the logger and the outcome may depend on but the policy cannot see."""
        episodes, after = self.episodes, self.episodes.after_rows
        context = [np.append(episodes.step, episodes.step[after] + 1)]
        for column in (episodes.time, episodes.source):
            if column is not None:
                order = np.unique(column, return_inverse=True)[1]
                context.append(np.append(order, order[after]))
        scaled = [(each - each.mean()) / each.std() for each in context if np.ptp(each)]
        return np.column_stack([self.x, *scaled]).astype(np.float32)

    @cached_property
    def states(self) -> States | None:
        return States.find(self.numbers, self.categories)

    def predict(self, model: AdditiveModel, chosen: Column | slice = slice(None)) -> Column:
        """The model's outputs at these observations."""
        return model(self.numbers[chosen], self.categories[chosen])

    def blocks(self, count: int) -> list[slice]:
        """So many rows, in blocks for which a value of every option takes little memory."""
        step = max(2**20 // self.options, 1)
        return [slice(start, min(start + step, count)) for start in range(0, count, step)]

    @property
    def has_many_options(self) -> bool:
        """If so, nothing holds a number for every row and option."""
        return self.options > MOST_PERSONALISED or self.coding.catalogue is not None

    @property
    def some(self) -> slice:
        """Rows from all over the log, so few that a value of every option takes little memory."""
        return slice(0, len(self), 1 + len(self) * max(self.options, 1000) // 2**21)

    def constant(self, values: Column) -> AdditiveModel:
        return AdditiveModel.constant(values, self.numbers.shape[1])

    @cached_property
    def users(self) -> Column:
        """What rows are held out by: their user, or where users are very few, a stretch of rows."""
        if len(np.unique(self.episodes.key_hash)) < _FEWEST_USERS:
            return np.arange(len(self)) * 100 // len(self)
        return self.episodes.key_hash[self.episodes.episode_of_row]

    @cached_property
    def fold(self) -> Column:
        return (unit_interval(mix(self.users, 0xF01D), self.seed) * FOLDS).astype(int)

    @cached_property
    def early_stopping(self) -> Column:
        """The rows of a fifth of the users."""
        return unit_interval(mix(self.users, 0x570B), self.seed) < 0.2

    @cached_property
    def weight(self) -> Column:
        """The sampling weight, or 0 for a row that must not be learned from."""
        episodes = self.episodes
        weight = np.ones(len(self)) if episodes.weight is None else episodes.weight
        return weight if episodes.trainable is None else weight * episodes.trainable

    @cached_property
    def grid(self) -> Column | None:
        """The doses that a policy chooses among, all well inside the logged range. None for labels."""
        if self.coding.actions.kind == "discrete":
            return None
        doses = self.episodes.action[:, 0].astype(float)
        if len(levels := np.unique(doses)) <= _DOSES:
            return levels
        low, high = np.quantile(doses, [0.005, 0.995])
        return np.unique(np.linspace(low, high, _DOSES))

    @property
    def options(self) -> int:
        """How many labels or doses there are to choose among."""
        return self.coding.actions.size if self.grid is None else len(self.grid)

    @cached_property
    def action(self) -> Column:
        """The position of each row's label, or of the nearest dose."""
        if self.grid is None:
            return self.episodes.action
        return np.searchsorted((self.grid[1:] + self.grid[:-1]) / 2, self.episodes.action[:, 0])

    @cached_property
    def counts(self) -> Column:
        return np.bincount(self.action, self.weight > 0, self.options)

    @cached_property
    def group_of(self) -> Column:
        """A few groups of the options: doses in bands of equal count, or the rarest labels as one."""
        if self.grid is None:
            return np.minimum(np.argsort(np.argsort(-self.counts, kind="stable")), _LABEL_GROUPS)
        below = (np.cumsum(self.counts) - self.counts) / max(self.counts.sum(), 1)
        return np.asarray(below * _DOSE_GROUPS, int)

    @cached_property
    def group(self) -> Column:
        """That of each row's action."""
        return np.asarray(self.group_of[self.action])

    @cached_property
    def is_evenly_randomised(self) -> bool:
        """Whether logged propensities show that each label had one chance in all states."""
        propensity = self.episodes.propensity
        if propensity is None or self.grid is not None:
            return False
        of_label = np.zeros(self.options)
        of_label[self.action] = propensity
        return bool(np.allclose(propensity, of_label[self.action]) and of_label.sum() < 1.01)

    @cached_property
    def logger(self) -> AdditiveModel:
        """The logits of the labels' chances, by boosted trees. Labels must be few."""
        sample = np.random.default_rng(self.seed).permutation(len(self))[:_LOGGER_ROWS]
        x, action, weight, users = (
            c[sample] for c in (self.x, self.action, self.weight, self.users)
        )
        model = fit_classifier(x, action, self.options, weight, users=users, max_iter=60)
        return model.reading(self.lookups)

    @cached_property
    def allowed(self) -> Allowed | None:
        return self.episodes.observations_allowed()
