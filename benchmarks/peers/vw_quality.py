"""Vowpal Wabbit's `--cb_adf` with interactions, over a grid of settings.

Its model is linear in each side's features, so its scores for single features give all the others.
"""

import itertools
import json
import sys
from pathlib import Path

import numpy as np
from vowpalwabbit import Workspace

RATES, PASSES, OWN_EFFECTS = (0.02, 0.1, 0.5), (1, 4), ("", "--ignore i")

folder = Path(sys.argv[1])
rows, actions, items = (
    (folder / name).read_text().splitlines() for name in ("rows", "actions", "items")
)
settings, scores, effects = [], [], []
for rate, passes, own in itertools.product(RATES, PASSES, OWN_EFFECTS):
    settings.append(f"-l {rate} --passes {passes} {own}".strip())
    files = f"-d {folder / 'log'} --cache_file {folder / f'cache{len(own)}'}"
    model = Workspace(f"--cb_adf -q ua -b 22 --holdout_off --quiet {files} {settings[-1]}")
    scores.append([[-cost for cost in model.predict([row, *actions])] for row in rows])
    effects.append([-cost for cost in model.predict([rows[0], *items])])
    model.finish()
np.savez(folder / "found.npz", scores=scores, effects=effects)
print(json.dumps({"settings": settings}))
