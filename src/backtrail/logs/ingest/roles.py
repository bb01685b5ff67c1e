"""Which column plays which role: as given, as remembered, as the format says, or by its name."""

from typing import Any

from backtrail.logs.ingest.default_features import (
    OBSERVATIONS,
    default_features,
    holds_transitions,
    next_features,
)
from backtrail.logs.ingest.inputs import PLAIN_FORMATS, Request
from backtrail.logs.ingest.names import ColumnNames, fold
from backtrail.logs.ingest.profile import BY_POLICY, Profile
from backtrail.spec import LogError, OptionError, ReadOptions, suggest
from backtrail.storage import Location

NONE = "none"
"""Given for a role, this says that no column has it."""
UNIFORM = "uniform"
COST = "cost"
"""The name of the outcome that holds each action's cost."""

_DEFAULT_NAMES = {
    "episode": ("episode", "episode_id", "eps_id"),
    "time": ("time", "t", "timestamp"),
    "action": ("action", "actions"),
    "reward": ("reward", "rewards"),
    "terminated": (
        "terminated",
        "terminateds",
        "terminations",
        "dones",
        "done",
        "terminal",
        "terminals",
    ),
    "truncated": ("truncated", "truncateds", "truncations", "timeouts"),
    "propensity": ("propensity", "action_prob"),
    "log_propensity": ("log_propensity", "action_logp"),
    "allowed": ("allowed", "action_mask"),
    "next_allowed": ("next_allowed",),
    "agent": ("agent", "agent_id", "agent_index"),
    "step_type": ("step_type",),
    "decision_id": ("decision_id",),
}
_ROLE_NAMES = {name for names in _DEFAULT_NAMES.values() for name in names}
KINDS = ("categories", "numbers")
"""These say how to read a feature, and give a column no role of its own."""
_SEVERAL = (
    "episode",
    "action",
    "features",
    "ignore",
    "next_features",
    "extras",
    "outcomes",
    *KINDS,
)
ROLES = (*dict.fromkeys([*_DEFAULT_NAMES, *_SEVERAL, "discount", "cost", "weight"]),)
_EVEN_IF_EMPTY = ("action", "reward", "terminated", "truncated")
_MISSED_IF_ABSENT = (
    "episode", "time", "terminated", "truncated", "allowed", "agent", "cost", "weight",
)  # fmt: skip
_ABOUT_ONE_FORMAT = ("normalized_actions", "read_option")
_ABOUT_OUTCOMES = ("rewards", "reward_window", "reward_time")
_ALTERNATIVES = (
    ("propensity", "log_propensity"),
    ("ends", "idle"),
    ("cost", "action_cost"),
    ("action_bounds", "normalized_actions"),
)


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def names_in(value: Any) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value or ())


def alternative(option: str) -> str | None:
    """The option that says the same thing in another way."""
    others = dict(_ALTERNATIVES) | {second: first for first, second in _ALTERNATIVES}
    return others.get(option)


def stated_options(options: ReadOptions, profile: Profile) -> dict[str, Any]:
    """What the user says of this log's chances alone, which no policy may remember."""
    stated: dict[str, Any] = {}
    text = options.propensity or ""
    if (text == UNIFORM or "=" in text) and not profile.names.find(text):
        stated["propensity"] = text
    if options.propensity_of is not None:
        stated["propensity_of"] = options.propensity_of
    return stated


def step_flags(names: ColumnNames) -> list[str]:
    """The columns `is_first` and `is_last`, if the table holds steps as RLDS lays them out."""
    first, last, terminal = map(names.find, ("is_first", "is_last", "is_terminal"))
    return [first, last] if first and last and (terminal or names.find("observation")) else []


def resolve_roles(
    request: Request, profile: Profile, warnings: list[str], only_features: bool = False
) -> ReadOptions:
    """The options in full, with each column spelled as the log spells it."""
    roles = _Roles(profile, warnings)
    given = {k: v for k, v in request.options.given().items() if v not in (None, (), {}, "auto")}
    for first, second in _ALTERNATIVES:
        if first in given and second in given:
            raise OptionError(f"Give either {flag(first)} or {flag(second)}, not both.")
    if "read_option" in given:
        given["read_option"] = request.stated.read_option
    of_one_log = {"query", "action_table", *stated_options(request.options, profile)}
    roles.take({k: v for k, v in given.items() if k not in of_one_log}, required=True)
    remembered = _remembered(request, profile)
    formats = {k: v for k, v in profile.roles.items() if k not in ("episode_per_file", BY_POLICY)}
    # A format knows its own columns better than a policy that was trained on another format.
    same_format = request.remembered and request.remembered.format in profile.formats
    for layer in (remembered, formats) if same_format else (formats, remembered):
        roles.take(layer, required=False)
    roles.take_by_name()
    if not only_features:
        roles.check(remembered)
    roles.take_features()
    # These options are saved with stores and policies, so they must hold no credentials.
    roles.chosen |= {
        "storage_option": None,
        "rewards": [str(Location(path)) for path in roles.chosen.get("rewards", ())] or None,
    }
    chosen = {k: v for k, v in roles.chosen.items() if v not in (None, (), {})}
    return ReadOptions.parse(chosen | {"format": ", ".join(profile.formats or ["table"])})


def check_columns(options: ReadOptions, profile: Profile) -> None:
    """Fail on a mistyped role before a long read, rather than after it."""
    given = {role: getattr(options, role) for role in ("episode", "time", "action")}
    _Roles(profile, []).take({k: v for k, v in given.items() if v}, required=True)


def _remembered(request: Request, profile: Profile) -> dict[str, Any]:
    if request.remembered is None:
        return {}
    options = request.remembered
    kept = {k: v for k, v in options.given().items() if v not in (None, (), {}, "auto")}
    kept = {k: v for k, v in kept.items() if k not in ("query", "propensity_of", "action_table")}
    formats = {*profile.formats, *(options.format or "table").split(", ")}
    if len(formats) > 1 and not formats <= set(PLAIN_FORMATS):
        kept = {k: v for k, v in kept.items() if k not in (*_ABOUT_ONE_FORMAT, *_ABOUT_OUTCOMES)}
    elif options.rewards and profile.names.find(options.reward or "reward"):
        kept = {k: v for k, v in kept.items() if k not in _ABOUT_OUTCOMES}
    return kept | {"read_option": request.stated.read_option}


class _Roles:
    def __init__(self, profile: Profile, warnings: list[str]) -> None:
        self.profile, self.warnings = profile, warnings
        self.names = ColumnNames(name for name in profile.columns if not name.startswith("__"))
        self.columns = self.names.columns
        self.chosen: dict[str, Any] = {}

    def take(self, options: dict[str, Any], required: bool) -> None:
        """Add the options that are still open. Unless `required`, those that do not fit are not."""
        has_reward_table = options.get("rewards") or self.chosen.get("rewards")
        used = self._used()
        for option, value in options.items():
            if option in self.chosen or alternative(option) in self.chosen:
                continue
            if option not in ROLES or (option in ("reward", "outcomes") and has_reward_table):
                self.chosen[option] = value
                continue
            names = self._rejoined(names_in(value))
            found = [self.names.find(name) for name in names]
            if names == (NONE,) and not found[0]:
                self.chosen[option] = (NONE,) if option in _SEVERAL else NONE
                continue
            if required and None in found:
                name = names[found.index(None)]
                hint = suggest(name, self.columns, "columns")
                raise LogError(
                    f"{self.profile.where}: no column {name!r} for {flag(option)}. {hint}"
                )
            present = [name for name in found if name is not None]
            if not required:
                present = [name for name in present if self._is_free(name, option, used)]
            partly = option in ("features", "ignore", "extras", "outcomes", *KINDS)
            if present and (partly or len(present) == len(names)):
                self.chosen[option] = tuple(present) if option in _SEVERAL else present[0]

    def _rejoined(self, pieces: tuple[str, ...]) -> tuple[str, ...]:
        """A list of names is split at its commas, but a name may hold some of its own."""
        names: list[str] = []
        for piece in pieces:
            names.append(piece)
            for count in range(min(len(names), 4), 1, -1):
                joined = (comma.join(names[-count:]) for comma in (",", ", "))
                if whole := next(filter(self.names.find, joined), None):
                    names[-count:] = [whole]
                    break
        return tuple(names)

    def _is_free(self, name: str, option: str, used: set[str]) -> bool:
        if option in ("ignore", *KINDS):
            return True
        is_usable = option in ("features", *_EVEN_IF_EMPTY) or not self._is_empty(name)
        return is_usable and not used.issuperset(self.names.leaves(name))

    def _used(self, but: tuple[str, ...] = KINDS) -> set[str]:
        roles = [role for role in ROLES if role not in but]
        return {x for role in roles for x in self.names.leaves(*names_in(self.chosen.get(role)))}

    def take_by_name(self) -> None:
        if flags := step_flags(self.names):
            self.take({"terminated": "is_terminal", "truncated": "is_last"}, required=False)
            self.chosen["ignore"] = (*dict.fromkeys([*self.chosen.get("ignore", ()), flags[0]]),)
        for role, names in _DEFAULT_NAMES.items():
            for name in names:
                if self._means(name, role):
                    self.take({role: name}, required=False)
        if self.chosen.get("rewards") and not self.chosen.get("reward_window"):
            self.take({"decision_id": "id"}, required=False)
        # Between an observation and the next one, a discount of 0 is what says that nothing follows.
        has_next = "next_features" in self.chosen or holds_transitions(self._spare())
        is_transitions = has_next and "terminated" not in self.chosen
        is_steps = flags or self.chosen.get("step_type") or is_transitions
        if is_steps and not self.names.find("next_discount"):
            self.take({"discount": "discount"}, required=False)
        info = self.names.find("policy_info")
        if info and self._used().isdisjoint(self.names.leaves(info)):
            self.chosen["extras"] = (*self.chosen.get("extras", ()), info)

    def _spare(self) -> ColumnNames:
        used = self._used()
        return ColumnNames(name for name in self.columns if name not in used)

    def _means(self, name: str, role: str) -> bool:
        """Whether a column of this name plays the role. Short and everyday words need more."""
        column = self.profile.columns.get(self.names.find(name) or "")
        if column is None:
            return role in ("action", "episode", "allowed", "next_allowed")  # These may be nested.
        if name == "t":
            return "episode" in self.chosen
        if name == "done":
            return column.kind == "boolean" or column.is_integer
        is_everyday = name in ("terminal", "terminals", "timeouts")
        return not is_everyday or any(self.names.find(x) for x in OBSERVATIONS)

    def check(self, remembered: dict[str, Any]) -> None:
        chosen, where = self.chosen, self.profile.where
        listing = suggest("", self.columns, "columns")
        if chosen.get("action", (NONE,)) == (NONE,) and NONE not in self.columns:
            wanted = names_in(remembered.get("action", "action"))[0]
            # Nobody typed the default name, so a column that looks like it is no likely match.
            hint = suggest(wanted, self.columns, "columns") if "action" in remembered else listing
            raise LogError(f"{where}: no column {wanted!r}. Name the action with --action. {hint}")
        if "reward" not in chosen and not chosen.get("rewards"):
            raise LogError(
                f"{where}: no column {remembered.get('reward', 'reward')!r}. Name the reward with "
                f"--reward, or give `--reward none` if you only want to clone. {listing}"
            )
        for role in _MISSED_IF_ABSENT:
            is_absent = role not in chosen and alternative(role) not in chosen
            if role in remembered and is_absent and not self.profile.roles:
                self.warnings.append(
                    f"{where}: the policy's logs had {', '.join(names_in(remembered[role]))} as "
                    f"{flag(role)}, but these do not. Give {flag(role)} if it has another name here."
                )
        for role, noun in (("action", "the action"), ("outcomes", "an outcome")):
            if shared := set(chosen.get("features", ())) & set(chosen.get(role, ())):
                raise OptionError(f"{min(shared)!r} cannot be both a feature and {noun}.")

    def take_features(self) -> None:
        if "features" not in self.chosen:
            self.chosen["features"] = self._default_features()
        elif ignored := self._used(but=tuple(role for role in ROLES if role != "ignore")):
            self.chosen["features"] = self._without(self.chosen["features"], ignored)
        if "next_features" not in self.chosen:
            features = self.chosen["features"]
            self.chosen["next_features"] = next_features(features, self._spare(), self.warnings)

    def _without(self, names: tuple[str, ...], dropped: set[str]) -> tuple[str, ...]:
        """A nested column keeps its one name unless it loses some of its parts."""
        kept: list[str] = []
        for name in names:
            leaves = self.names.leaves(name)
            left = [leaf for leaf in leaves if leaf not in dropped]
            kept += [name] if left == leaves else left
        return tuple(kept)

    def _default_features(self) -> tuple[str, ...]:
        names = self._without(tuple(dict.fromkeys(map(self._top, self.columns))), self._used())
        empty, role_words = set(filter(self._is_empty, names)), self._role_words()
        free = [x for x in names if fold(x) not in (_ROLE_NAMES if x in empty else role_words)]
        return default_features(free, empty, self._spare(), self.warnings)

    def _top(self, column: str) -> str:
        """The name of the nested column that this one is a part of, or else its own."""
        top = column.partition(".")[0]
        return top if top and top not in self.columns else column

    def _is_empty(self, name: str) -> bool:
        return not any(self.profile.columns[leaf].present for leaf in self.names.leaves(name))

    def _role_words(self) -> set[str]:
        """Columns named after a role that was switched off or went to their like are no features."""
        words = {"propensity", "log_propensity", "action_prob", "action_logp", "dones"}
        return words | {
            role for role in _DEFAULT_NAMES if names_in(self.chosen.get(role)) == (NONE,)
        }
