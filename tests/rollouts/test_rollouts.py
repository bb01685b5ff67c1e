import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from PIL import Image

from backtrail.episodes import End
from backtrail.rollouts import Decision, rollout
from backtrail.spec import LogError
from tests.rollouts.environments import Chores, Count, Echo

COUNT = "tests.rollouts.environments:Count-v0"


def test_episode_i_starts_from_seed_plus_i():
    result = rollout("random", COUNT, episodes=4, seed=1)
    assert result.returns.tolist() == [6, 10, 3, 6]
    assert result.standard_error == pytest.approx(np.std([6, 10, 3, 6], ddof=1) / 2)
    episodes = result.logs().load()
    assert episodes.features["obs"].ravel().tolist() == [0, 1, 2, 0, 1, 2, 3, 0, 1, 0, 1, 2]
    assert episodes.after["obs"].ravel().tolist() == [3, 4, 2, 3]
    assert episodes.ends.tolist() == [End.TRUNCATED, End.TERMINATED, End.TERMINATED, End.TRUNCATED]
    assert episodes.spec.actions.labels == (5, 6, 7)
    assert episodes.propensity == pytest.approx(1 / 3)


def test_returns_equal_those_of_a_plain_loop():
    def lean(observation):
        return int(observation[2] > 0)

    env, expected = gymnasium.make("CartPole-v1"), []
    for seed in range(7, 12):
        (observation, _), total, done = env.reset(seed=seed), 0, False
        while not done:
            observation, reward, terminated, truncated, _ = env.step(lean(observation))
            total, done = total + reward, terminated or truncated
        expected.append(total)
    assert rollout(lean, "CartPole-v1", episodes=5, seed=7, copies=3).returns.tolist() == expected


def test_copies_and_workers_change_no_episode():
    def serial(function, arguments):
        return [function(argument) for argument in arguments]

    ways = [{"copies": 1}, {"copies": 5}, {"executor": serial, "workers": 3}]
    first, *others = [
        rollout("random", "CartPole-v1", episodes=8, **way).logs().load() for way in ways
    ]
    for other in others:
        assert other.action.tolist() == first.action.tolist()
        assert other.identity.tolist() == first.identity.tolist()
    shared = rollout("random", "CartPole-v1", steps=101, executor=serial, workers=3)
    assert shared.steps == shared.logs().rows == 101


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("copy", [True, False])
def test_vector_environments_keep_the_true_final_observation(mode, copy):
    def vector():
        return SyncVectorEnv(
            [lambda: CopyingCount(masked="info")] * 3, copy=copy, autoreset_mode=mode
        )

    episodes = rollout("random", vector(), episodes=8).logs().load()
    assert len(episodes) == 8
    assert set(episodes.lengths) == {2, 3, 4}
    assert episodes.features["obs"][:, 0].tolist() == episodes.step.tolist()
    assert episodes.after["obs"][:, 0].tolist() == episodes.lengths.tolist()
    assert episodes.reward.tolist() == (episodes.step + 1).tolist()
    assert (episodes.action != episodes.step % 3).all()
    assert (episodes.after_allowed.argmin(axis=1) == episodes.lengths % 3).all()
    for steps in (7, 8, 9, 10):
        episodes = rollout("random", vector(), steps=steps).logs().load()
        assert episodes.rows == steps
        assert episodes.reward.tolist() == (episodes.step + 1).tolist()


@pytest.mark.parametrize("mode", AutoresetMode)
def test_vector_masks(mode):
    vector = SyncVectorEnv([lambda: CopyingCount(masked="method")] * 3, autoreset_mode=mode)
    # Another vector environment of the same task may have written to the shared metadata.
    other = next(one for one in AutoresetMode if one != mode)
    vector.metadata = vector.metadata | {"autoreset_mode": other}
    episodes = rollout("random", vector, episodes=20).logs().load()
    assert episodes.features["obs"][:, 0].tolist() == episodes.step.tolist()
    assert (episodes.allowed == (np.arange(3) != episodes.step[:, None] % 3)).all()
    assert (episodes.action != episodes.step % 3).all()


class CopyingCount(Count):
    """Gymnasium itself loses the final observation of an environment that reuses its array."""

    def seen(self):
        observation, info = super().seen()
        return observation.copy(), info


def test_a_limit_on_steps_leaves_the_running_episodes_open():
    result = rollout("random", COUNT, steps=7, env_options={"length": 3}, copies=2)
    episodes = result.logs().load()
    assert episodes.lengths.tolist() == [3, 3, 1]
    assert episodes.ends.tolist() == [End.TRUNCATED, End.TRUNCATED, End.OPEN]
    assert episodes.after["obs"].ravel().tolist() == [3, 3, 1]
    assert (result.to_dict()["unfinished"], result.to_dict()["mean_finished_return"]) == (1, 6)


@pytest.mark.parametrize("masked", ["observation", "info", "method"])
def test_masks_are_obeyed_and_recorded(masked):
    episodes = rollout("random", COUNT, episodes=30, env_options={"masked": masked}).logs().load()
    assert (episodes.allowed == (np.arange(3) != episodes.step[:, None] % 3)).all()
    assert episodes.allowed[np.arange(episodes.rows), episodes.action].all()
    assert set(episodes.action[episodes.step == 0]) == {1, 2}
    assert episodes.propensity == pytest.approx(0.5)
    assert len(episodes.spec.features) == 1


def test_turns_of_tic_tac_toe():
    def first_free(observation, mask):
        return Decision(int(mask.argmax()), 1.0)

    # The first player takes 0, 2, 4 and 6, a diagonal; the second learns of it after its last turn.
    result = rollout(first_free, "classic/tictactoe-v3", episodes=1)
    episodes = result.logs().load()
    assert result.agents == {"player_1": 1, "player_2": -1}
    assert episodes.agent.tolist() == ["player_1", "player_2"]
    assert episodes.action.tolist() == [0, 2, 4, 6, 1, 3, 5]
    assert episodes.reward.tolist() == [0, 0, 0, 1, 0, 0, -1]
    assert episodes.features["obs.observation"].sum(axis=(1, 2, 3)).tolist() == [
        0,
        2,
        4,
        6,
        1,
        3,
        5,
    ]
    assert episodes.propensity.tolist() == [1] * 7

    cut = rollout({"player_1": first_free, "player_2": "random"}, "classic/tictactoe-v3", steps=3)
    episodes = cut.logs().load()
    assert sorted(episodes.lengths) == [1, 2]
    assert episodes.after["obs.observation"].sum(axis=(1, 2, 3)).tolist() == [3, 3]


def test_agents_with_unlike_spaces_join_and_leave(tmp_path):
    result = rollout("random", Chores, env_options={"guest": True}, episodes=5, record=tmp_path)
    episodes = result.logs().load()
    lengths = dict(zip(episodes.agent, episodes.lengths, strict=True))
    assert lengths == {"cook": 4, "waiter": 4, "guest": 2}
    assert (len(episodes), result.episodes, result.steps) == (15, 5, 20)
    assert result.logs().options.agent == "agent"
    assert episodes.returns().mean() == pytest.approx(result.mean_return)
    is_cook = episodes.agent[episodes.episode_of_row] == "cook"
    assert (np.isnan(episodes.features["obs"][:, 2]) == ~is_cook).all()
    assert (episodes.allowed[:, 2] == is_cook).all()
    assert episodes.propensity == pytest.approx(np.where(is_cook, 1 / 3, 1 / 2))


@pytest.mark.parametrize(
    ("space", "kind", "propensity"),
    [
        (spaces.Box(np.float32([0, -2]), np.float32([1, 2])), "continuous", 1 / 4),
        (spaces.Box(-2, 2, ()), "continuous", 1 / 4),
        (spaces.MultiDiscrete([2, 3], start=[1, 0]), "discrete", 1 / 6),
        (spaces.MultiBinary(11), "composite", 1 / 2048),
        (spaces.Dict(gear=spaces.Discrete(2), push=spaces.Box(0, 5, (1,))), "composite", 1 / 10),
        (spaces.Tuple([spaces.Discrete(2), spaces.Discrete(2)]), "discrete", 1 / 4),
        (spaces.Box(np.float32([-np.inf, 0]), np.inf), "continuous", None),
    ],
    ids=str,
)
def test_random_actions_of_any_space_are_recorded(space, kind, propensity, tmp_path):
    nested = spaces.Dict(
        cell=spaces.Discrete(4),
        parts=spaces.Tuple([spaces.Box(0, 255, (4, 4, 3), np.uint8), spaces.Text(2, charset="ab")]),
    )
    env = Echo(nested, space)
    episodes = rollout("random", env, episodes=4, record=tmp_path, file_rows=3).logs().load()
    features = {feature.name: feature for feature in episodes.spec.features}
    assert {name: feature.kind for name, feature in features.items()} == {
        "obs.cell": "category",
        "obs.parts.0": "image",
        "obs.parts.1": "category",
    }
    texts = np.array(features["obs.parts.1"].categories)[episodes.features["obs.parts.1"]]
    assert texts.tolist() == [seen["parts"][1] for at, seen in enumerate(env.seen) if at % 4 < 3]
    assert episodes.spec.actions.kind == kind
    taken = episodes.action
    if kind == "discrete":
        taken = np.array(episodes.spec.actions.labels)[taken]
    given = [
        np.hstack(list(a.values()) if isinstance(a, dict) else np.ravel(a)) for a in env.actions
    ]
    np.testing.assert_allclose(taken, given, rtol=1e-6)
    if propensity:
        assert episodes.propensity == pytest.approx(propensity)


def test_correlated_noise_drifts_but_covers_the_same_range():
    def actions(correlation):
        result = rollout("random", "Pendulum-v1", episodes=16, noise_correlation=correlation)
        return result.logs().load()

    plain, drifting = actions(0.0), actions(0.9)
    for episodes, expected in ((plain, 0), (drifting, 0.9)):
        torque = episodes.action.reshape(16, 200)
        assert np.corrcoef(torque[:, 1:].ravel(), torque[:, :-1].ravel())[0, 1] == pytest.approx(
            expected, abs=0.05
        )
        assert torque.std() == pytest.approx(4 / np.sqrt(12), rel=0.1)
        assert episodes.spec.actions.low == (-2,) and episodes.spec.actions.declared
    assert drifting.propensity is None


def test_plain_rules_act_in_the_command_and_in_python(cli):
    def played(rule, env, **options):
        return rollout(rule, env, episodes=3, **options).logs().load()

    assert played("uniform", COUNT).action.tolist() == played("random", COUNT).action.tolist()
    assert played("always:-1.5", "Pendulum-v1").action == pytest.approx(-1.5)
    # The label 5 is forbidden at every third step, where the others share its chance.
    masked = played("always:5", COUNT, env_options={"masked": "info"})
    assert ((masked.action == 0) == (masked.step % 3 != 0)).all()
    assert masked.propensity == pytest.approx(np.where(masked.action == 0, 1, 0.5))

    left = cli("rollout", "always:0", "--env", "CartPole-v1", "--json").json
    assert left["mean_return"] == rollout(lambda observation: 0, "CartPole-v1").mean_return
    assert "no action '2'" in cli("rollout", "always:2", "--env", "CartPole-v1").err
    assert "environment has none" in cli("rollout", "column:a", "--env", "CartPole-v1").err


def test_a_function_must_answer_with_an_action():
    with pytest.raises(LogError, match="9 is not in the action space"):
        rollout(lambda observation: 9, COUNT)


def test_the_command_takes_options_and_saves_a_video(cli, tmp_path):
    video = tmp_path / "first.gif"
    given = ["--env", COUNT, "--env-option", "length=4", "--episodes", 3, "--video", video]
    result = cli("rollout", "random", *given, "--json").json
    assert (result["episodes"], result["mean_return"], result["standard_error"]) == (3, 10, 0)
    with Image.open(video) as film:
        assert (film.n_frames, film.info["duration"]) == (5, 100)


@pytest.mark.parametrize(
    "name",
    ["pettingzoo.classic.rps_v2", "pettingzoo.classic.rps_v2:env", "pettingzoo.classic:rps_v2"],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_pettingzoo_environments_are_found_by_module(cli, name):
    result = cli("rollout", "random", "--env", name, "--env-option", "max_cycles=3", "--json").json
    assert (result["mean_return"], result["mean_length"]) == (0, 3)
    assert result["min_return"] < 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--env", "Cartpol-v1"], "Did you mean 'CartPole-v1'"),
        (["--env", "CartPole-v9"], "v9"),
        (["--env", "nowhere:Thing-v0"], "No module named 'nowhere'"),
        (["--env", COUNT, "--env-option", "size=2"], "size"),
        (["--env", COUNT, "--env-option", "size"], "KEY=VALUE"),
        (["--env", COUNT, "--episodes", 0], "at least 1"),
        (["--env", COUNT, "--episodes", 1, "--steps", 1], "not both"),
        (["--env", COUNT, "--video", "film.mp4"], ".gif"),
        (["--env", COUNT, "--workers", 2], "--ray"),
    ],
)
def test_bad_usage_is_explained(cli, arguments, message):
    outcome = cli("rollout", "random", *arguments)
    assert outcome.status == 2
    assert message in outcome.err
