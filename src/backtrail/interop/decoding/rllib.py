"""What RLlib's three layouts share: the meaning of its column names."""

from collections.abc import Collection
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from backtrail.spec import ReadOptions
from backtrail.tables.format import Content

BOOKKEEPING = frozenset(
    """action_dist_inputs actions_for_env advantages embeddings env_id infos loss_mask
    prev_actions prev_rewards q_values seq_lens state_in state_out unroll_id value_targets
    values_bootstrapped vf_preds weights weights_seq_no batch_indexes module_id""".split()  # noqa: SIM905
)
"""Columns about the run that wrote the log. They are read only when an option names them."""
STEP_COLUMNS = frozenset(
    """eps_id t agent_id agent_index obs new_obs actions rewards terminateds truncateds dones
    action_prob action_logp""".split()  # noqa: SIM905
)


def roles_for(names: Collection[str], options: ReadOptions) -> dict[str, Any]:
    """The roles of those of RLlib's columns that are present."""
    roles: dict[str, Any] = {
        role: (name,) if role in ("episode", "features", "next_features", "action") else name
        for role, name in (
            ("episode", "eps_id"),
            ("time", "t"),
            ("features", "obs"),
            ("next_features", "new_obs"),
            ("action", "actions"),
            ("reward", "rewards"),
            ("terminated", "terminateds" if "terminateds" in names else "dones"),
            ("truncated", "truncateds"),
            # The logarithm comes first: it does not round a small probability to zero.
            ("log_propensity", "action_logp")
            if "action_logp" in names
            else ("propensity", "action_prob"),
        )
        if name in names
    }
    if "eps_id" not in names and not options.episode:
        # Without a key, sorting by step would shuffle episodes together.
        roles.pop("time", None)
    if options.propensity or options.log_propensity:
        roles = {role: name for role, name in roles.items() if not role.endswith("propensity")}
    if "obs" not in names:
        roles["ignore"] = tuple(n for n in names if n in STEP_COLUMNS and not _named(n, roles))
    return roles


def learn_from(table: pa.Table, content: Content, options: ReadOptions) -> None:
    """Add what only the rows can tell: whether there are several agents, and the kind of action."""
    roles = dict(content.roles)
    for name in ("agent_index", "agent_id"):
        if name in table.column_names and _names_agents(table[name]):
            roles["agent"] = name
    if "actions" in table.column_names and options.action in ((), ("actions",)):
        kind = table["actions"].type
        is_vector = hasattr(kind, "value_type")
        kind = kind.value_type if is_vector else kind
        if pa.types.is_integer(kind):
            roles.setdefault("action_kind", "discrete")
        elif pa.types.is_floating(kind) and is_vector:
            roles["action_kind"] = "continuous"
            suggest_bounds(content, options)
    content.roles = roles


def suggest_bounds(content: Content, options: ReadOptions, bounds: str = "LOW,HIGH") -> None:
    """No field says whether continuous actions were normalised, so the user has to."""
    hint = (
        "RLlib by default logs continuous actions on a scale of -1..1, not as the environment "
        f"received them. If it did so here, give --normalized-actions {bounds}."
    )
    if not (options.normalized_actions or options.action_bounds or hint in content.warnings):
        content.warnings.append(hint)


def _names_agents(column: pa.ChunkedArray) -> bool:
    if pa.types.is_integer(column.type):
        return bool(pc.max(column).as_py())
    return bool(column.null_count < len(column))


def _named(name: str, roles: dict[str, Any]) -> bool:
    return any(value in (name, (name,)) for value in roles.values())
