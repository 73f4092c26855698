"""`lightrl eval --video`: a policy at play, as a GIF or an MP4."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import chain, islice
from pathlib import Path

import gymnasium as gym
import numpy as np
from PIL import Image

from lightrl.collect.matches import play
from lightrl.collect.playing import play_episodes
from lightrl.data.environments import seen_as
from lightrl.envs.batched import BatchedEnv, EnvList
from lightrl.envs.factory import Env
from lightrl.envs.history import image_layout
from lightrl.envs.spaces import Spaces, Tree, named_leaves
from lightrl.envs.teams import infer_spaces, open_game
from lightrl.errors import RunError, UsageError
from lightrl.loading import to_play
from lightrl.policies.base import Policy
from lightrl.policies.team import TeamPolicy
from lightrl.runtime.seeding import fork_rng
from lightrl.storage.files import output_path, replacing

_SMALLEST_SIDE = 160
_Film = tuple[Iterator[np.ndarray], float]  # the images, and how many make a second


def record_video(
    policy: Policy | TeamPolicy,
    env: object,
    out: str | os.PathLike[str],
    *,
    episodes: int = 1,
    seed: int = 0,
    greedy: bool = True,
    max_frames: int = 1000,
) -> None:
    """Records the environment's own rendering, or if it has none its image observations.

    Args:
        out: a .gif file, or an .mp4 file, which needs the program ffmpeg.
        max_frames: where the video is cut.
    """
    path, env = output_path(out, ".gif", ".mp4"), to_play(env)
    if path.suffix.lower() == ".mp4" and not shutil.which("ffmpeg"):
        raise UsageError("An MP4 needs the program ffmpeg. Install it, or ask for a .gif.")
    if isinstance(policy, TeamPolicy):
        film = _film_of_team(policy, env, episodes, seed, greedy)
    else:
        film = _film(policy, env, episodes, seed, greedy)
    with fork_rng(seed), film as (arrays, rate):
        images = map(_enlarged, islice(arrays, max_frames))
        first = next(images)
        with replacing(path) as draft:
            if path.suffix.lower() == ".gif":
                first.save(draft, "GIF", save_all=True, append_images=images, duration=max(1000 / rate, 20), loop=0)
            else:
                _encode(chain([first], images), first.size, rate, draft)


@contextmanager
def _film(policy: Policy, env: Env, episodes: int, seed: int, greedy: bool) -> Iterator[_Film]:
    with closing(_open(seen_as(env, policy.spaces), seed, policy.spaces)) as envs, policy.acting():
        single = envs.envs[0] if isinstance(envs, EnvList) and envs.envs[0].render_mode == "rgb_array" else None
        rate = 15 if single is None else single.metadata.get("render_fps") or 30
        seen = _play(policy, env, envs, episodes, seed, greedy)
        yield (_observed(env, envs, each) if single is None else _rendered(single) for each in seen), rate


@contextmanager
def _film_of_team(policy: TeamPolicy, env: Env, episodes: int, seed: int, greedy: bool) -> Iterator[_Film]:
    policy.require_fit(infer_spaces(env, plays=False), str(env))
    try:
        game = open_game(Env(**env.settings | {"render_mode": "rgb_array"}))
    except TypeError as error:
        raise UsageError(f"{env} has no pictures for a video. Give it render_mode='rgb_array'.") from error
    steps = play(policy, [game], episodes, seed, greedy=greedy, max_steps=2**62)
    with closing(steps):
        yield (_rendered(game.env) for _ in steps), game.env.metadata.get("render_fps") or 10


def _open(env: Env, seed: int, like: Spaces) -> BatchedEnv:
    if like.on_device:  # there may be no second one
        return env.make(1, seed, like=like)
    try:
        single = Env(**env.settings | {"render_mode": "rgb_array"}).make_one()
    except (TypeError, AssertionError):  # it takes no such argument
        return env.make(1, seed, like=like)
    if isinstance(single, gym.Env) and not isinstance(single, gym.vector.VectorEnv):  # an envpool pool is both
        return EnvList([single]).read_like(like)
    single.close()
    return env.make(1, seed, like=like)


def _play(policy: Policy, env: Env, envs: BatchedEnv, episodes: int, seed: int, greedy: bool) -> Iterator[Tree]:
    """The observation before each step of the first row."""
    first, shares = envs.reset(seed), np.zeros(envs.num_envs, int)
    policy.require_fit(envs.spaces, str(env))
    shares[0] = episodes
    yield first.values
    for move in play_episodes(policy, envs, first, shares, explore=not greedy, max_steps=np.inf):
        episodes -= len(move.episodes)
        if episodes:
            yield move.step.observation.values


def _rendered(env: gym.Env) -> np.ndarray:
    try:
        return np.asarray(env.render(), np.uint8)
    except gym.error.DependencyNotInstalled as error:
        raise UsageError(f"Rendering needs a package, as in lightrl's video extra. {error}") from error
    except Exception as error:
        if not type(error).__module__.startswith(("mujoco", "glfw", "OpenGL")):
            raise
        raise UsageError(
            f"MuJoCo cannot draw here ({error}). Without a display, set MUJOCO_GL=egl or osmesa."
        ) from error


def _observed(env: Env, envs: BatchedEnv, observation: Tree) -> np.ndarray:
    for name, space in envs.spaces.observations.leaves.items():
        if (layout := image_layout(space)) and space.dtype == np.uint8:
            image = named_leaves(observation)[name][0]
            image = image.transpose(1, 2, 0) if layout == "chw" else image
            return image if layout == "hw" or image.shape[2] == 3 else image[..., -1]
    raise UsageError(f"{env} has no pictures for a video. Give it render_mode='rgb_array', as Gymnasium describes.")


def _enlarged(image: np.ndarray) -> Image.Image:
    times = -(-_SMALLEST_SIDE // max(image.shape[:2]))
    return Image.fromarray(image.repeat(times, 0).repeat(times, 1)).convert("RGB")


def _encode(images: Iterator[Image.Image], size: tuple[int, int], rate: float, path: Path) -> None:
    given = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{size[0]}x{size[1]}", "-r", str(rate), "-i", "-"]
    made = ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-pix_fmt", "yuv420p", "-f", "mp4", "-y", str(path.resolve())]
    command = ["ffmpeg", "-loglevel", "error", "-xerror", *given, *made]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as ffmpeg:
        assert ffmpeg.stdin is not None
        with suppress(BrokenPipeError):  # it has failed, and will say why
            for image in images:
                ffmpeg.stdin.write(image.tobytes())
        complaint = ffmpeg.communicate()[1].decode(errors="replace").strip()
    if ffmpeg.returncode or complaint:  # some versions end with 0 on a full disk
        cause = complaint.splitlines()[0] if complaint else f"status {ffmpeg.returncode}"
        raise RunError(f"ffmpeg could not write in {path.parent} ({cause}). Check the room there, or ask for a .gif.")
