"""Which of the columns without a role are features, and which hold the next observation."""

import re
from collections.abc import Iterable

from backtrail.logs.ingest.names import ColumnNames, fold

OBSERVATIONS = ("features", "obs", "observation", "observations")
_NEXT = ("next_obs", "new_obs", "next_observation", "next_observations", "next_features")
_RLLIB_BOOKKEEPING = {
    "action_dist_inputs", "action_logp", "action_prob", "advantages", "agent_id", "agent_index",
    "dones", "infos", "module_id", "prev_actions", "prev_rewards", "seq_lens", "t", "type",
    "unroll_id", "value_targets", "values_bootstrapped", "vf_preds", "weights", "weights_seq_no",
}  # fmt: skip
_ROW_NUMBERS = re.compile(r"Unnamed: \d+|__index_level_\d+__")


def default_features(
    free: Iterable[str], empty: set[str], spare: ColumnNames, warnings: list[str]
) -> tuple[str, ...]:
    """`free` names the candidates, and `spare` holds all columns that have no role."""
    names = []
    for name in free:
        if not _ROW_NUMBERS.fullmatch(name):
            names.append(name)
        elif name not in empty:
            warnings.append(f"The column without a name ({name}) is not taken as a feature.")
    observed = [name for name in names if _group(name) in OBSERVATIONS]
    following = [name for name in names if _group(name) in _NEXT]
    names = [name for name in names if _group(name) not in _NEXT]
    if observed:
        names = [name for name in names if fold(name) not in _RLLIB_BOOKKEEPING]
    if observed and following:
        if others := [name for name in names if _group(name) not in OBSERVATIONS]:
            warnings.append(
                f"Not taken as features, since {following[0]} has no next values for them: "
                f"{', '.join(others)}. Name them in --features or --ignore."
            )
        return tuple(observed)
    next_names = {f"next_{fold(name)}" for name in names}
    later = [name for name in names if fold(name) in next_names]
    features = tuple(name for name in names if fold(name) not in next_names)
    if later and not next_features(features, spare, []):
        warnings.append(
            f"Not taken as features, since they look like later values: {', '.join(later)}. "
            "As next observations they need a next_ column for every feature."
        )
    return features


def next_features(
    features: tuple[str, ...], spare: ColumnNames, warnings: list[str]
) -> tuple[str, ...]:
    """A column for each feature, or none at all."""
    own = set(spare.leaves(*features))
    usable = ColumnNames(name for name in spare.columns if name not in own)
    wholes = [found for name in _NEXT if (found := usable.find(name))]
    following = []
    for name in features:
        _, dot, rest = name.partition(".")
        spellings = [f"next_{name}", *(f"{whole}.{name}" for whole in wholes)]
        if wholes and (len(features) == 1 or _group(name) in OBSERVATIONS):
            spellings += [wholes[0] + dot + rest, wholes[0]]
        if not (found := next(filter(None, map(usable.find, spellings)), None)):
            if wholes:
                warnings.append(
                    f"{wholes[0]} is not used, since it has no next value for {name!r}. "
                    "Give --next-features, with one column for each feature."
                )
            return ()
        following.append(found)
    return tuple(following)


def holds_transitions(spare: ColumnNames) -> bool:
    """Whether these columns are observations and next ones, apart from a discount."""
    names = {fold(name) for name in spare.columns} - {"discount"}
    current = {name for name in names if f"next_{name}" in names}
    return any(map(spare.find, _NEXT)) or 0 < len(names) == 2 * len(current)


def _group(name: str) -> str:
    return fold(name.partition(".")[0])
