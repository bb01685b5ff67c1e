"""The collection workload on RLlib's episode objects, called directly and without connectors."""

import json
import sys
import time
from pathlib import Path

import numpy as np
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

sys.path.append(str(Path(__file__).parents[1]))
from collect_workload import CHUNK, FEATURES, FRAMES, checksum, first_observations, steps


def started(observation):
    episode = SingleAgentEpisode()
    episode.add_env_reset(observation)
    return episode


def training_batch(chunks, blank):
    batch = {
        "obs": np.zeros((len(chunks), CHUNK, FEATURES), np.float32),
        "next_obs": np.zeros((len(chunks), CHUNK, FEATURES), np.float32),
        "frames": np.zeros((len(chunks), CHUNK, FRAMES, FEATURES), np.float32),
        "action": np.zeros((len(chunks), CHUNK), np.int64),
        "previous_action": np.zeros((len(chunks), CHUNK), np.int64),
        "reward": np.zeros((len(chunks), CHUNK)),
        "value": np.zeros((len(chunks), CHUNK)),
    }
    earlier = {"neg_index_as_lookback": True}
    for row, chunk in enumerate(chunks):
        length = len(chunk)
        seen = np.array(chunk.get_observations(slice(1 - FRAMES, None), fill=blank, **earlier))
        actions = np.array(chunk.get_actions(slice(-1, None), fill=0, **earlier))
        batch["obs"][row, :length] = seen[FRAMES - 1 : -1]
        batch["next_obs"][row, :length] = seen[FRAMES:]
        batch["frames"][row, :length] = seen[np.arange(length)[:, None] + np.arange(FRAMES)]
        batch["action"][row, :length] = actions[1:]
        batch["previous_action"][row, :length] = actions[:-1]
        batch["reward"][row, :length] = chunk.get_rewards()
        batch["value"][row, :length] = chunk.get_extra_model_outputs("value")
    return batch


def main(agents, count):
    first, blank = first_observations(agents), np.zeros(FEATURES, np.float32)
    running, ended_chunks, start = [started(one) for one in first], [], time.process_time()
    for step, observations, actions, rewards, ended in steps(agents, count):
        frames = np.array([e.get_observations(slice(-FRAMES, None), fill=blank) for e in running])
        previous = np.array([episode.get_actions(-1, fill=0) for episode in running])
        for place, episode in enumerate(running):
            episode.add_env_step(
                observations[place],
                actions[place],
                rewards[place],
                terminated=ended[place],
                extra_model_outputs={"value": rewards[place]},
            )
            if ended[place]:
                ended_chunks.append(episode)
                running[place] = started(first[place])
        if step % CHUNK == CHUNK - 1:
            chunks = ended_chunks + [episode for episode in running if len(episode)]
            running = [episode.cut(FRAMES - 1) if len(episode) else episode for episode in running]
            batch, ended_chunks = training_batch(chunks, blank), []
    rate = agents * count / (time.process_time() - start)
    print(json.dumps({"rate": rate, "checksum": checksum(frames, previous, *batch.values())}))


main(*map(int, sys.argv[1:]))
