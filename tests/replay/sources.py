"""A source of episodes that counts how often it is read."""

import numpy as np


class Blocks:
    def __init__(self, episodes, count):
        parts = np.array_split(np.arange(len(episodes)), min(count, len(episodes)))
        self.blocks = [episodes.take(part) for part in parts]
        self.spec = episodes.spec
        self.block_rows = [block.rows for block in self.blocks]
        self.reads = 0

    def block(self, index):
        self.reads += 1
        return self.blocks[index]
