"""What a policy adds to each observation: earlier frames, and the time. Images become channel-first here."""

from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from lightrl.envs.spaces import Tree, named_leaves

TIME_KEY = "time"
_SMALLEST_IMAGE = 8


def image_layout(space: Space, chosen: str = "auto") -> str | None:
    """Where an image's channels are: "chw", "hwc", or "hw" for one channel. None for anything but an image."""
    if not isinstance(space, Box) or chosen == "flat":
        return None
    shape = space.shape
    if len(shape) == 2:
        return "hw" if space.dtype == np.uint8 and min(shape) >= _SMALLEST_IMAGE else None
    if len(shape) != 3:
        return None
    if chosen != "auto":
        return chosen
    layout, sides = ("hwc", shape[:2]) if shape[2] <= shape[0] else ("chw", shape[1:])
    return layout if min(sides) >= _SMALLEST_IMAGE else None


def library_of(values: Any) -> Any:
    return np if isinstance(values, np.ndarray) else torch


def zeros_beside(rows: Any, width: int) -> Any:
    """[len(rows), width] floats, of the same library and device."""
    library = library_of(rows)
    return library.zeros((rows.shape[0], width), dtype=library.float32, device=rows.device)


class FrameStack:
    """Turns a batch of environment observations into the policy's. They may be arrays or tensors.

    A stack is oldest first, and starts an episode filled with its first frame. Images stack along their channels,
    anything else along a new first axis.

    Attributes:
        leaves: the space of each leaf that the policy sees.
        layouts: the layout in the environment of each leaf that is an image.
        depths: how many frames each stacked leaf holds.
    """

    def __init__(self, leaves: dict[str, Space], frame_stack: int, time_aware: bool, layout: str) -> None:
        self.frame_stack, self.time_aware = frame_stack, time_aware
        self.layouts = {name: found for name, space in leaves.items() if (found := image_layout(space, layout))}
        self._unchanged = frame_stack == 1 and not time_aware and not self.layouts
        self.lone_name = "observation" if time_aware else ""
        self.time_key = TIME_KEY if TIME_KEY not in leaves else f"episode_{TIME_KEY}"
        self.leaves = {name or self.lone_name: self._space(name, space) for name, space in leaves.items()}
        self.images = {name or self.lone_name for name in self.layouts}
        self.depths = dict.fromkeys(self.leaves, frame_stack)
        if time_aware:
            self.leaves[self.time_key] = Box(0.0, np.inf, (1,), np.float32)

    def begin(self, observation: Tree) -> Tree:
        """The view of episodes' first observations."""
        return observation if self._unchanged else self._view(observation, None)

    def advance(self, previous: Tree, observation: Tree) -> Tree:
        """The view one step after the view `previous`."""
        return observation if self._unchanged else self._view(observation, named_leaves(previous))

    def _view(self, observation: Tree, previous: dict[str, Any] | None) -> Tree:
        view = {}
        for name, leaf in named_leaves(observation).items():
            key, frame = name or self.lone_name, self._frame(name, leaf)
            if self.frame_stack > 1:
                older = [frame] * (self.frame_stack - 1) if previous is None else [previous[key][:, frame.shape[1] :]]
                frame = library_of(frame).concatenate([*older, frame], axis=1)
            view[key] = frame
        if self.time_aware:
            view[self.time_key] = zeros_beside(frame, 1) if previous is None else previous[self.time_key] + 1
        return view.get("", view)

    def _frame(self, name: str, leaf: Any) -> Any:
        layout = self.layouts.get(name)
        if layout == "hwc":
            is_tensor = isinstance(leaf, torch.Tensor)
            return leaf.permute(0, 3, 1, 2).contiguous() if is_tensor else leaf.transpose(0, 3, 1, 2).copy()
        return leaf[:, None] if layout == "hw" or (layout is None and self.frame_stack > 1) else leaf

    def _space(self, name: str, space: Space) -> Space:
        def stacked(values: np.ndarray) -> np.ndarray:
            frame = self._frame(name, np.asarray(values)[None])
            return np.concatenate([frame] * self.frame_stack, axis=1)[0] if self.frame_stack > 1 else frame[0]

        if isinstance(space, Box):
            return (
                Box(stacked(space.low), stacked(space.high), dtype=space.dtype.type)
                if space.shape or self.frame_stack > 1
                else space
            )
        if self.frame_stack == 1:
            return space
        assert isinstance(space, Discrete | MultiDiscrete)
        return MultiDiscrete(stacked(np.asarray(space.n) if isinstance(space, Discrete) else space.nvec))
