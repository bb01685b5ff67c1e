"""One episode as an animated GIF."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from backtrail.spec import OptionError, warn
from backtrail.storage.atomic import atomic_path

MAX_FRAMES = 2_000
_DEFAULT_FRAMES_PER_SECOND = 30


class Video:
    """The frames of an environment that renders to arrays."""

    def __init__(self, environment: Any, path: str | os.PathLike[str]) -> None:
        self._environment, self._path = environment, Path(path)
        self._frames: list[Image.Image] = []
        self._cut = False
        if self._path.suffix.lower() != ".gif" or self._path.is_dir():
            raise OptionError(f"--video writes a file whose name ends in .gif, not {str(path)!r}.")

    def add_frame(self) -> None:
        if len(self._frames) == MAX_FRAMES:
            self._cut = True
            return
        from gymnasium.error import DependencyNotInstalled

        try:
            frame = self._environment.render()
        except DependencyNotInstalled as error:
            raise OptionError(
                f"--video cannot render this environment: {error} For pygame, run in backtrail's "
                "source folder: pip install '.[video]'"
            ) from error
        except NotImplementedError:
            frame = None
        if isinstance(frame, tuple | list) and frame:  # A vector environment's first copy.
            frame = frame[0]
        if not isinstance(frame, np.ndarray):
            raise OptionError("--video needs an environment that has the render mode rgb_array.")
        # With a palette, a frame takes a third of the memory.
        picture = Image.fromarray(frame.astype(np.uint8)).convert("RGB")
        self._frames.append(picture.quantize(method=Image.Quantize.FASTOCTREE))

    def save(self) -> None:
        if self._cut:
            warn(f"The video shows only the first {MAX_FRAMES:,} steps of the episode.")
        rate = self._environment.metadata.get("render_fps") or _DEFAULT_FRAMES_PER_SECOND
        first, *others = self._frames
        with atomic_path(self._path) as draft:
            # Viewers slow down frames shorter than 20 ms.
            duration = max(20, round(1000 / rate))
            first.save(draft, "GIF", save_all=True, append_images=others, duration=duration, loop=0)
