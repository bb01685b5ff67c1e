"""A subpolicy run over whole episodes, so that each row is decided with its history."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from backtrail.coding import ACTION, REWARD
from backtrail.episodes import Column, Episodes, extend_actions, gather, with_actions
from backtrail.policy.decisions import Decisions, label_places
from backtrail.policy.distribution import Distribution
from backtrail.policy.scorer import Arrays
from backtrail.policy.subpolicy import Subpolicy
from backtrail.spec import Actions, CompositeActions, DiscreteActions

_SLAB_BYTES, _SLAB_ROWS = 1 << 26, 1 << 17
_SCORE_BYTES = 32
"""For each row and label: the score, and the few arrays that the acting rule makes of it."""

Allowed = Callable[[Column | slice], Column]
"""From some rows to their mask, which for all rows together may be too large to hold."""
_Step = tuple[Arrays, Arrays, Column | None]
"""Inputs, state and allowed actions."""


def in_blocks(subpolicy: Subpolicy, episodes: Episodes) -> Iterator[tuple[Column, Distribution]]:
    """Some entries of `episodes.observations()`, in order, and what the subpolicy does there.

    History comes from the logged actions. Labels are the subpolicy's, whatever the episodes' are.
    Where the log allows none of them, the subpolicy chooses among them all.
    """
    most = rows_at_once(subpolicy)
    if subpolicy.coding.actions.kind != "discrete":
        most = sys.maxsize
    parts, rows = list[tuple[Column, Distribution]](), 0
    for part in _parts(subpolicy, episodes):
        if parts and rows + len(part[0]) > most:
            yield _joined(parts)
            parts, rows = [], 0
        parts.append(part)
        rows += len(part[0])
    yield _joined(parts)


def rows_at_once(subpolicy: Subpolicy) -> int:
    """How many rows' scores and probabilities fit into a block."""
    return max(_SLAB_BYTES // (_SCORE_BYTES * subpolicy.coding.actions.size), 1)


def _joined(parts: Sequence[tuple[Column, Distribution]]) -> tuple[Column, Distribution]:
    entries = np.concatenate([entries for entries, _ in parts])
    joined = Distribution.join([part for _, part in parts])
    if (np.diff(entries) > 0).all():
        return entries, joined
    order = np.argsort(entries)
    return entries[order], joined.take(order)


def _parts(subpolicy: Subpolicy, episodes: Episodes) -> Iterator[tuple[Column, Distribution]]:
    coding, rows = subpolicy.coding, episodes.rows
    coded, allowed = (
        coding.encode_observations(episodes),
        _allowed_in(episodes, coding.actions),
    )
    if subpolicy.sees_actions:
        episodes = _renumbered(episodes, coding.actions)
    # An entry of `after` stands one step past the row that it follows, so columns need a spare.
    if subpolicy.sees_actions:
        coded[ACTION] = _with_spare(coding.action_inputs(_known(episodes.action, coding.actions)))
    if subpolicy.sees_rewards:
        coded[REWARD] = _with_spare(coding.reward_inputs(episodes.reward))
    place = np.concatenate([np.arange(rows), episodes.after_rows + 1])
    episode = episodes.episode_of_row[np.concatenate([np.arange(rows), episodes.after_rows])]
    history = _History(subpolicy, coded, allowed, place, episodes.first_rows[episode])
    if not subpolicy.recurrent or not rows:
        for slab, own in history.slabs():
            yield np.arange(slab.start, slab.stop), subpolicy.distribution(*own)[0]
        return

    state = Arrays()
    for step, current in _steps(subpolicy, episodes.offsets):
        state = state if step else subpolicy.initial_state(len(current))
        part, state = subpolicy.distribution(*history.at(current, state, slice(len(current))))
        yield current, part
        following = episodes.following[current]
        if (apart := following >= rows).any():
            after = following[apart]
            yield after, subpolicy.distribution(*history.at(after, state, apart))[0]


def decide(
    subpolicy: Subpolicy,
    coded: Mapping[str, Column],
    allowed: Allowed | None,
    offsets: Column | None,
    taken: Column | None,
    rng: np.random.Generator,
    wanted: Sequence[str],
) -> Iterator[tuple[Column | slice, Decisions]]:
    """A drawn action for each of some rows in episode order, a few rows at a time.

    Without `offsets` each row starts an episode. `taken` holds the actions that were really taken,
    with -1 or NaN where none is known: there, later rows see the drawn one.
    """
    rows = len(next(iter(coded.values())))
    place = first = np.arange(rows)
    if offsets is not None:
        first = np.repeat(offsets[:-1], np.diff(offsets))
    coding, columns = subpolicy.coding, dict(coded)
    unknown: Column = np.zeros(rows, bool)
    if subpolicy.sees_actions:
        discrete = isinstance(coding.actions, DiscreteActions)
        if taken is None:
            taken = np.full(rows, -1) if discrete else np.full((rows, coding.actions.size), np.nan)
        unknown = taken < 0 if discrete else np.isnan(taken.sum(axis=1))
        columns[ACTION] = coding.action_inputs(_known(np.nan_to_num(taken), coding.actions))
    if subpolicy.sees_rewards:
        columns.setdefault(REWARD, np.zeros(rows, np.float32))
    history = _History(subpolicy, columns, allowed, place, first)
    if offsets is None or not rows or not (subpolicy.recurrent or unknown.any()):
        for slab, own in history.slabs():
            yield slab, subpolicy.decide(*own, rng, wanted)[0]
        return

    state = Arrays()
    for step, current in _steps(subpolicy, offsets):
        state = state if step else subpolicy.initial_state(len(current))
        part, state = subpolicy.decide(
            *history.at(current, state, slice(len(current))), rng, wanted
        )
        if (drawn := unknown[current]).any():
            columns[ACTION][current[drawn]] = coding.action_inputs(part.action[drawn])
        yield current, part


class _History:
    """Coded columns, and for each observation its place among the rows and its episode's first."""

    def __init__(
        self,
        subpolicy: Subpolicy,
        coded: Mapping[str, Column],
        allowed: Allowed | None,
        place: Column,
        first: Column,
    ) -> None:
        self.subpolicy, self.coded, self.allowed = subpolicy, coded, allowed
        self.place, self.first = place, first

    def at(self, entries: Column | slice, state: Arrays, carried: Column | slice) -> _Step:
        """What a subpolicy takes at these entries, with the `carried` rows of a state."""
        place, first = self.place[entries], self.first[entries]

        def shifted(column: Column, shift: int) -> Column:
            return gather(column, shift, place, first, place) if shift else column[entries]

        inputs = {}
        for name, view in self.subpolicy.views.items():
            parts = [shifted(self.coded[view.column], shift) for shift in view.shifts]
            inputs[name] = parts[0] if isinstance(view.shift, int) else np.stack(parts, axis=1)
        allowed = None if self.allowed is None else self.allowed(entries)
        return inputs, {name: values[carried] for name, values in state.items()}, allowed

    def slabs(self) -> Iterator[tuple[slice, _Step]]:
        """Every entry from the initial state, in slabs that bound the memory of frames and scores."""
        subpolicy, count = self.subpolicy, len(self.place)
        inputs = sum(
            self.coded[v.column][:1].nbytes * len(v.shifts) for v in subpolicy.views.values()
        )
        inputs += _state_bytes(subpolicy)
        row_bytes = inputs + _SCORE_BYTES * subpolicy.coding.actions.size * len(
            subpolicy.components
        )
        size = max(1, min(_SLAB_BYTES // row_bytes, _SLAB_ROWS))
        for start in range(0, max(count, 1), size):
            slab = slice(start, min(start + size, count))
            yield slab, self.at(slab, subpolicy.initial_state(slab.stop - start), slice(None))


def _state_bytes(subpolicy: Subpolicy) -> int:
    return sum(values.nbytes for values in subpolicy.initial_state(1).values())


def _steps(subpolicy: Subpolicy, offsets: Column) -> Iterator[tuple[int, Column]]:
    """Step 0 and the first row of some episodes, then step 1 and their second, and so on.

    The longest come first, so each list is a prefix of the last. As many go together as have room
    for their states and scores.
    """
    row_bytes = _state_bytes(subpolicy) // 4 + _SCORE_BYTES * subpolicy.coding.actions.size
    lengths, together = np.diff(offsets), max(_SLAB_BYTES // row_bytes, 1)
    order = np.argsort(-lengths, kind="stable")
    for group in np.split(order, range(together, len(order), together)):
        first, descending = offsets[group], -lengths[group]
        for step in range(int(lengths[group[0]])):
            yield step, first[: np.searchsorted(descending, -step)] + step


def _allowed_in(episodes: Episodes, actions: Actions) -> Allowed | None:
    """Over these labels, for entries of `episodes.observations()`."""
    if actions.kind != "discrete" or (masks := episodes.observations_allowed()) is None:
        return None
    logged = episodes.spec.actions
    places = label_places(actions, extend_actions(logged, actions))
    is_same, is_logged = np.array_equal(places, np.arange(logged.size)), places < logged.size

    def allowed(entries: Column | slice) -> Column:
        mask = masks[entries]
        if not is_same:
            mask = mask.take(places, axis=1, mode="clip") & is_logged
        return mask | ~mask.any(axis=1, keepdims=True)

    return allowed


def _with_spare(column: Column) -> Column:
    return np.concatenate([column, column[:1]])


def _renumbered(episodes: Episodes, actions: Actions) -> Episodes:
    """The subpolicy's labels keep their positions, and those that only the log has come after."""
    logged = episodes.spec.actions
    return with_actions(
        episodes, extend_actions(actions, logged) if actions.kind == logged.kind else actions
    )


def _known(action: Column, actions: Actions) -> Column:
    """A label that the scorers have never seen counts as no action."""
    if isinstance(actions, DiscreteActions):
        return np.where(action < actions.size, action, -1)
    if isinstance(actions, CompositeActions):
        action = action.copy()
        for space, part in zip(actions.spaces, actions.slices, strict=True):
            if isinstance(space, DiscreteActions):
                action[:, part] = _known(action[:, part], space)
    return action
