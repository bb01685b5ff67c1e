"""Vowpal Wabbit's median time for one decision among candidates, after one pass over a log."""

import json
import statistics
import sys
import time
from pathlib import Path

from vowpalwabbit import Workspace


def line(namespace, values):
    features = (f"{k}={v}" if isinstance(v, str) else f"{k}:{v}" for k, v in values.items())
    return f"|{namespace} {' '.join(features)}"


def median_milliseconds(predict, users):
    seconds = []
    for user in users:
        start = time.perf_counter()
        predict(user)
        seconds.append(time.perf_counter() - start)
    return 1000 * statistics.median(seconds)


given = json.loads(Path(sys.argv[1]).read_text())
items = {item["item"]: line("a", item) for item in given["items"]}
users = [f"shared {line('u', user)}" for user in given["users"]]
model = Workspace("--cb_explore_adf -q ua --epsilon 0.1 --quiet")
for row in given["log"]:
    item, cost, chance = row.pop("item"), -row.pop("reward"), row.pop("propensity")
    model.learn([f"shared {line('u', row)}", f"0:{cost}:{chance} {items[item]}"])

lines = list(items.values())
assert len(model.predict([users[0], *lines])) == len(lines)
parsed = [model.parse([user, *lines]) for user in users[:20]]
assert len(model.predict(parsed[0])) == len(lines)
print(
    json.dumps(
        {
            "text": median_milliseconds(lambda user: model.predict([user, *lines]), users),
            "parsed": median_milliseconds(model.predict, parsed * (len(users) // len(parsed))),
        }
    )
)
