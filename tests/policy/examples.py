"""Small policies with every kind of encoder, and rows for them, made without a reader.

Other packages' tests use these too, to check that every way of asking a policy agrees.
"""

from functools import cache

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from backtrail import models
from backtrail.coding import Coding
from backtrail.policy import Component, Policy, Regression, Subpolicy
from backtrail.policy.network import Network
from backtrail.spec import ContinuousActions, DiscreteActions, Feature, ReadOptions

LABELS = DiscreteActions(labels=("a", "b", "c"))
PRICES = ContinuousActions(low=(300.0,), high=(500.0,))
ROLES = ReadOptions(episode="user", time="step", action="offer", reward="spend")

X = Feature(name="x", kind="number")
MEMBER = Feature(name="member", kind="boolean")
PLACE = Feature(name="place", kind="vector", shape=(2,))
PLAN = Feature(name="plan", kind="category", categories=("free", "paid"))
# Large vocabularies are looked up, and small ones multiplied.
TOWN = Feature(name="town", kind="category", categories=tuple(f"t{i}" for i in range(70)))
PHOTO = Feature(name="photo", kind="image", shape=(6, 5, 3))
TABULAR = (X, MEMBER, PLACE, PLAN, TOWN)

_SMALL = models.Layers(hidden=(8,))
_TOKENS = models.MLPConfig(layers=_SMALL)
_CNN = models.CNNConfig(filters=((8, 3, 2), (8, 3, 1)), size=12)
_NORMED = models.Layers(hidden=(8, 6), activation="silu", layer_norm=True, dropout=0.3)

ENCODERS = {
    "mlp": (models.MLPConfig(layers=_NORMED), TABULAR, {}),
    "embedding": (models.EmbeddingConfig(size=3), (PLAN, TOWN), {}),
    "cnn": (_CNN, (PHOTO,), {"frames": 2}),
    "combiner": (models.CombinerConfig(cnn=_CNN), (*TABULAR, PHOTO), {}),
    "stack": (_TOKENS, TABULAR, {"frames": 3, "previous_action": True, "previous_reward": True}),
    "gru": (models.GRUConfig(tokenizer=_TOKENS, size=6), TABULAR, {"previous_action": True}),
    "lstm": (models.LSTMConfig(tokenizer=_TOKENS, size=6), TABULAR, {}),
}
WEIGHTS = ("dummy", "trained")


def make_coding(features=(X,), actions=LABELS, centre=0.5, scale=2.0):
    entries = sum(f.size for f in features if f.kind not in ("category", "image"))
    return Coding(
        features=features,
        actions=actions,
        centre=(centre,) * entries,
        scale=(scale,) * entries,
        flagged=(0,) if entries > 1 else (),
        reward_scale=3.0,
        value_offset=0.0,
    )


def make_config(coding, encoder=_TOKENS, head=None, **views):
    encoder, actions = encoder.reading(models.ModelSpec.of(coding, **views)), coding.actions
    given = {"latent": encoder.latent, "layers": models.Layers(hidden=())} | (head or {})
    if actions.kind == "discrete":
        return models.ActorConfig(
            encoder=encoder, head=models.ScoreHeadConfig(size=actions.size, **given)
        )
    spaces = getattr(actions, "spaces", [actions])
    size = sum(space.size for space in spaces if space.kind == "continuous")
    labels = tuple(space.size for space in spaces if space.kind == "discrete")
    return models.ActorConfig(
        encoder=encoder, head=models.GaussianHeadConfig(size=size, labels=labels, **given)
    )


def policy_of(coding, config, actor, roles=ROLES, **rule):
    subpolicy = Subpolicy(coding, (Component(Network(actor)),))
    return Policy({"default": subpolicy}, read_options=roles).with_rule(**rule)


def fixed_policy(outputs, actions=LABELS, features=(X,), roles=ROLES, log_std=-1.0, **rule):
    """Gives every row these scores, or these means on the scale -1..1."""
    coding = make_coding(features, actions)
    config = make_config(coding)
    actor = config.build()
    weights = {name: np.zeros_like(values) for name, values in models.weights_of(actor).items()}
    if actions.kind == "discrete":
        weights["head.output.bias"] = np.array(outputs)
    else:
        weights["head.output.bias"] = np.arctanh(outputs)
        weights["head.log_std"] += log_std
    return policy_of(coding, config, models.with_weights(actor, weights), roles, **rule)


def priced(policy, *mixture):
    """The policy's scorer under a mixture of offsets, each given as a share and a number per label."""
    subpolicy = policy.subpolicy_for()
    components = tuple(
        Component(subpolicy.scorers[0], share, offsets=Regression.constant(own, subpolicy.coding))
        for share, own in mixture
    )
    return policy.replace(subpolicies={"default": Subpolicy(subpolicy.coding, components)})


def random_inputs(specs, leading, config, seed=0):
    rng, inputs = np.random.default_rng(seed), {}
    for name, spec in specs.items():
        shape = (*leading, *spec.shape)
        if spec.dtype == "float32":
            inputs[name] = rng.normal(size=shape).astype(np.float32)
        else:
            top = {"categories": config.inputs.categories, "previous_action": 4}.get(name, 256)
            inputs[name] = rng.integers(0, top, shape).astype(spec.dtype)
    return inputs


def fitted(config, actor):
    """The actor after some gradient steps towards random targets."""
    leading = (8, 3) if config.recurrent else (24,)
    inputs = random_inputs(config.input_specs, leading, config.encoder)
    targets = random_inputs(config.output_specs, leading, config.encoder, seed=1)

    def loss(actor):
        outputs, _ = actor(inputs)
        return sum(jnp.mean((outputs[name] - targets[name]) ** 2) for name in targets)

    @eqx.filter_jit
    def update(actor):
        return jax.tree.map(
            lambda weight, slope: weight - 0.1 * slope, actor, jax.grad(loss)(actor)
        )

    for _ in range(30):
        actor = update(actor)
    return actor


@cache
def example_policy(encoder, weights="trained", actions=LABELS):
    """It samples, so that its probabilities show every score. Its roles are `ROLES`."""
    template, features, views = ENCODERS[encoder]
    coding = make_coding(features, actions)
    config = make_config(coding, template, **views)
    actor = config.build(seed=1)
    if weights != "initial":
        actor = actor.with_dummy_weights() if weights == "dummy" else fitted(config, actor)
    return policy_of(coding, config, actor, sample=True)


def example_rows(policy, lengths=(4, 1, 3), seed=0):
    """Whole histories as row dicts in episode order, with missing values and unseen categories."""
    rng, coding, rows = np.random.default_rng(seed), policy.subpolicy_for().coding, []
    for user, length in enumerate(lengths):
        for step in range(length):
            values = {
                "x": None if len(rows) % 5 == 2 else round(rng.normal(), 3),
                "member": bool(rng.integers(2)),
                "place": rng.normal(size=2).round(3).tolist(),
                "plan": ["free", "paid", "trial", None][len(rows) % 4],
                "town": f"t{rng.integers(70)}",
                "photo": rng.integers(0, 256, PHOTO.shape).tolist(),
            }
            taken = (
                "abc"[rng.integers(3)]
                if coding.actions.kind == "discrete"
                else rng.uniform(300, 500)
            )
            features = {feature.name: values[feature.name] for feature in coding.features}
            logged = {"offer": taken, "spend": float(rng.integers(9))}
            rows.append({"user": f"u{user}", "step": step} | features | logged)
    return rows


def chances(answers):
    """The `p_<label>` fields of some row dicts, as an array."""
    return np.array([[row[f"p_{label}"] for label in LABELS.labels] for row in answers])


def onnx_feed(session, rows):
    """The raw features of some row dicts, in the types that an exported model asks for."""
    feed = {}
    for given in session.get_inputs():
        if given.name in rows[0]:
            values = [row[given.name] for row in rows]
            if given.type == "tensor(string)":
                feed[given.name] = np.array([value or "" for value in values], object)
            else:
                dtype = given.type.removeprefix("tensor(").removesuffix(")")
                feed[given.name] = np.array(values, {"float": "float32"}.get(dtype, dtype))
    return feed


def onnx_chances(path, rows):
    """ONNX Runtime's probabilities for rows in episode order, asked for one row at a time."""
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    shapes = {given.name: given.shape[1:] for given in session.get_inputs()}
    names, answers, carried = [output.name for output in session.get_outputs()], [], {}
    for row in rows:
        if row["step"] == 0:
            carried = {
                "state": np.zeros((1, *shapes.get("state", ())), np.float32),
                "previous_action": np.array([-1]),
                "previous_reward": np.zeros(1, np.float32),
            }
        feed = onnx_feed(session, [row]) | {k: v for k, v in carried.items() if k in shapes}
        answer = dict(zip(names, session.run(None, feed), strict=True))
        answers.append(answer["probabilities"][0])
        carried = {
            "state": answer.get("next_state"),
            "previous_action": np.array([LABELS.labels.index(row["offer"])]),
            "previous_reward": np.array([row["spend"]], np.float32),
        }
    return np.array(answers)
