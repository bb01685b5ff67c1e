"""Lines of `action:cost:probability tag|namespace feature:value ...`.

Under `--cb` each line is a decision. Under `--cb_adf` a decision is an optional `shared` line, a
line for each action, of which the one taken has the label, and an empty line.
"""

import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import chain

from backtrail.interop.vw.examples import (
    Actions,
    Example,
    checked_label,
    read_examples,
    unsupported,
)
from backtrail.interop.vw.features import Tokens, number, valued, word
from backtrail.storage import LogFile
from backtrail.storage.log_file import HEAD_SIZE
from backtrail.tables.encodings import head_text
from backtrail.tables.format import Format

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_LABEL = re.compile(rf"[^\s:|]+:{_NUMBER}:{_NUMBER}")
_SURE = re.compile(
    rf"((\d+\s+)*|ca\s+){_LABEL.pattern}(\s[^|]*)?\||(shared|(ccb|slates) (shared|action))\s[^|]*\|"
)
_UNLABELLED = re.compile(r"('\S*\s*|\S*)\|")
_OTHER_KINDS = {
    "ccb": "conditional contextual bandits (CCB)",
    "slates": "slates",
    "ca": "continuous actions (CATS)",
}

_word, _number = lru_cache(2**16)(word), lru_cache(2**16)(number)


def _head(file: LogFile) -> list[str]:
    lines = [line.strip() for line in re.split(r"\r\n?|\n", head_text(file).strip())]
    return lines[:-1] if len(file.head()) == HEAD_SIZE and lines[1:] else lines


def _is_vw(file: LogFile) -> bool:
    """Tables may have bars between their cells too, but those start with a header."""
    lines = [line for line in _head(file) if line]
    if file.suffix == ".vw" or not lines:
        return file.suffix == ".vw"
    if _SURE.match(lines[0]):
        return True
    is_sure = any(_SURE.match(line) and not re.match(r"\S*\|", line) for line in lines)
    has_none = all(re.match(r"\|.*[^|]$", line) for line in lines)
    return bool(_UNLABELLED.match(lines[0])) and (is_sure or has_none)


def _is_multiline(file: LogFile) -> bool:
    if not _is_vw(file):
        return False
    groups = [group.split("\n") for group in re.split(r"\n\n+", "\n".join(_head(file)))]
    if any(re.match(r"shared\b", group[0]) for group in groups):
        return True
    labelled = [sum(":" in x.partition("|")[0] for x in group) for group in groups]
    has_several = any(group[1:] for group in groups)
    return has_several and max(labelled) <= 1 and (bool(groups[1:]) or labelled == [1])


def _split(line: str, tally: Counter[str]) -> tuple[list[str], str, str]:
    """The words of its label, its tag, and its features."""
    start, bar, features = line.partition("|")
    if not start:
        return [], "", features
    words, tag = start.split(), ""
    if words[0] in _OTHER_KINDS:
        raise unsupported(_OTHER_KINDS[words[0]])
    if not bar:
        raise ValueError(
            f"{line[:40]!r} has no bar (|) before its features. The file may be cut off"
        )
    if words[-1].startswith("'") or not start[-1].isspace():
        if words[-1] == "shared" or _LABEL.fullmatch(words[-1]):
            tally["touching"] += 1
        else:
            tag = words.pop().removeprefix("'")
    return words, tag, features


def _features(text: str) -> Tokens:
    tokens: Tokens = []
    for section in text.split("|"):
        words, namespace, scale = section.split(), "", 1.0
        if words and not section[0].isspace():
            namespace, _, factor = words.pop(0).partition(":")
            if factor and not re.fullmatch(_NUMBER, factor):
                raise ValueError(
                    f"the namespace {namespace!r} is followed by {factor!r}, which is no number"
                )
            scale = float(factor or 1)
        for place, feature in enumerate(words):
            name, _, value = feature.partition(":")
            if not value:
                tokens.append((_word(namespace, name), scale))
                continue
            try:
                tokens.append((_number(namespace, name or str(place)), scale * float(value)))
            except ValueError:
                tokens.append((valued(namespace, name, value), scale))
    return tokens


def _label(text: str) -> tuple[float, float]:
    if text.count(":") != 2:
        raise ValueError(
            f"the label {text!r} is not action:cost:probability, so this is no contextual bandit log"
        )
    return checked_label(*text.split(":")[1:])


def _single_lines(lines: Iterator[str], _: Actions, tally: Counter[str]) -> Iterator[Example]:
    for line in filter(None, lines):
        words, tag, features = _split(line, tally)
        example = Example(features=_features(features), more={"tag": tag} if tag else {})
        names = [text.partition(":")[0] for text in words]
        if odd := [name for name in names if not re.fullmatch(r"\d{1,9}", name)]:
            hint = " For actions with features, give --format vw-adf" if odd[0] == "shared" else ""
            raise ValueError(
                f"{odd[0]!r} is not the number of an action, as in 2:-1:0.25.{hint}".rstrip(".")
            )
        for name, text in zip(names, words, strict=True):
            if name != text:
                if example.action is not None:
                    raise ValueError("several actions have a cost, but a decision takes only one")
                example.action, (example.cost, example.probability) = int(name), _label(text)
        example.candidates = [*map(int, names)] if names[1:] else None
        yield example


def _multiple_lines(
    lines: Iterator[str], actions: Actions, tally: Counter[str]
) -> Iterator[Example]:
    example, offered, taken = Example(features=[]), list[tuple[str, str]](), None
    is_begun = False
    for line in chain(lines, [""]):
        if not line:
            if offered[1:] and len({tag for tag, _ in offered}) == 1:
                offered = [("", own) for _, own in offered]  # Such a tag names the event.
            if offered:
                example.candidates = actions.numbers(offered, lambda x: (x[0], _features(x[1])))
                example.action = None if taken is None else example.candidates[taken]
                yield example
            elif is_begun:
                raise ValueError(
                    "the example that ends here has no actions. The file may be cut off"
                )
            example, offered, taken, is_begun = Example(features=[]), [], None, False
            continue
        words, tag, features = _split(line, tally)
        if words == ["shared"]:
            if is_begun:
                raise ValueError(
                    "a shared line must come first. Put an empty line between examples"
                )
            example.features, example.more = _features(features), {"tag": tag} if tag else {}
        else:
            if words and (words[1:] or ":" in words[0]):
                if taken is not None or words[1:]:
                    raise ValueError(
                        "a second action has a cost, but a decision takes only one. Put an empty line "
                        "between examples or, if each line is a decision, give --format vw"
                    )
                taken, (example.cost, example.probability) = len(offered), _label(words[0])
            offered.append((tag, features))
        is_begun = True


FORMATS = (
    Format(name="vw-adf", detect=_is_multiline, read=partial(read_examples, _multiple_lines)),
    Format(name="vw", detect=_is_vw, read=partial(read_examples, _single_lines)),
)
