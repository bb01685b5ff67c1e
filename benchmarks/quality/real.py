"""Real randomised trials, and real labelled data turned into randomised logs."""

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.linear_model import LinearRegression

from benchmarks.harness import DATA, peer_python
from benchmarks.quality.task import Task, label, position

FOLDS = 5
HILLSTROM = [
    "recency", "history_segment", "history", "mens", "womens", "zip_code", "newbie", "channel",
]  # fmt: skip
_ACTG = [
    "age", "wtkg", "hemo", "homo", "drugs", "karnof", "oprior", "z30", "zprior", "preanti", "race",
    "gender", "str2", "strat", "symptom", "cd40", "cd80",
]  # fmt: skip
_STAR = ["grade", "gender", "ethnicity", "birth", "lunch", "area"]


def trial(features: pd.DataFrame, arm: pd.Series, outcome: pd.Series, fold: int) -> Task:
    """One of five folds is held out. A gain is its weighted mean outcome, adjusted by regression."""
    arm = label(np.unique(arm, return_inverse=True)[1])
    chance = pd.Series(arm).map(pd.Series(arm).value_counts(normalize=True)).to_numpy()
    is_new = np.random.default_rng(0).permutation(len(arm)) % FOLDS == fold
    x = pd.get_dummies(features, dtype=float)
    x, outcome = x.fillna(x.mean()), outcome.to_numpy(float)
    surprise = outcome - LinearRegression().fit(x[~is_new], outcome[~is_new]).predict(x)
    log = features.assign(action=arm, reward=outcome, propensity=chance)

    def gain(actions: np.ndarray) -> float:
        return (((actions == arm[is_new]) / chance[is_new] - 1) * surprise[is_new]).mean()

    return Task(log[~is_new], features[is_new], gain, is_real=True)


def hillstrom(fold: int, outcome: str = "visit") -> Task:
    table = pd.read_csv(DATA / "trials" / "hillstrom.csv.gz")
    return trial(table[HILLSTROM], table["segment"], table[outcome], fold)


def actg(fold: int, outcome: str = "cd420", sign: int = 1) -> Task:
    table = pd.read_csv(DATA / "trials" / "ACTG175.txt", sep=" ")
    return trial(table[_ACTG], table["arms"], sign * table[outcome], fold)


def star(fold: int) -> Task:
    """Each pupil's first year, in which the class was drawn at random."""
    table = pd.read_csv(DATA / "trials" / "star.csv.gz").query("prev_cls == 'new'")
    table = table.dropna(subset="z")
    return trial(table[_STAR], table["cls"], table["z"], fold)


def labelled(features: pd.DataFrame, classes: np.ndarray, seed: int) -> Task:
    """The logger guesses the class at random, and earns 1 if it is right. 30% are held out."""
    rng = np.random.default_rng(seed)
    classes = np.unique(classes, return_inverse=True)[1]
    count, is_new = classes.max() + 1, rng.random(len(classes)) < 0.3
    guess = rng.integers(count, size=len(classes))
    log = features.assign(
        action=label(guess), reward=1.0 * (guess == classes), propensity=1 / count
    )
    return Task(
        log[~is_new],
        features[is_new],
        lambda actions: np.mean(position(actions) == classes[is_new]) - 1 / count,
        1 - 1 / count,
        is_real=True,
    )


def bundled(name: str, seed: int) -> Task:
    """One of the data sets that come with scikit-learn."""
    x, classes = getattr(datasets, f"load_{name}")(return_X_y=True)
    return labelled(pd.DataFrame(x).add_prefix("x"), classes, seed)


def survey(name: str, seed: int) -> Task:
    """Fair's survey of marriages, or the 1996 American election study, as statsmodels ships them."""
    environment = peer_python("econml").parents[1]
    table = pd.read_csv(
        next(environment.rglob(f"datasets/{name}/{name}.csv")), sep=r"[,\s]", engine="python"
    )
    table.columns = table.columns.str.strip("'\"")
    classes = table.pop("occupation" if name == "fair" else "PID")
    return labelled(table, classes.to_numpy(), seed)
