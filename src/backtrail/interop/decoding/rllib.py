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
_ROLES = {
    "eps_id": "episode",
    "t": "time",
    "obs": "features",
    "new_obs": "next_features",
    "actions": "action",
    "rewards": "reward",
    "dones": "terminated",
    "terminateds": "terminated",
    "truncateds": "truncated",
    "action_prob": "propensity",
    "action_logp": "log_propensity",
}
_SEVERAL = ("episode", "features", "next_features", "action")
STEP_COLUMNS = frozenset([*_ROLES, "agent_id", "agent_index"])


def roles_for(names: Collection[str], options: ReadOptions) -> dict[str, Any]:
    """The roles of those of RLlib's columns that are present."""
    roles: dict[str, Any] = {role: name for name, role in _ROLES.items() if name in names}
    if "log_propensity" in roles:  # It does not round a small probability to zero.
        roles.pop("propensity", None)
    if "eps_id" not in names and not options.episode:
        # Without a key, sorting by step would shuffle episodes together.
        roles.pop("time", None)
    if options.propensity or options.log_propensity:
        roles = {role: name for role, name in roles.items() if not role.endswith("propensity")}
    if "obs" not in names:
        roles["ignore"] = tuple(sorted(STEP_COLUMNS.intersection(names) - set(roles.values())))
    return {role: (name,) if role in _SEVERAL else name for role, name in roles.items()}


def learn_from(
    table: pa.Table, content: Content, options: ReadOptions, may_be_normalised: bool = True
) -> None:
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
            if may_be_normalised:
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
