"""The lines of the comparison. Every library gets the same environment, network, batch and updates a frame."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Work:
    """`goal` is the return that is timed, and `target` the ratio wanted over the first of the `peers`."""

    method: str
    env: str
    num_envs: int
    frames: int
    rollout_steps: int
    batch_size: int = 0
    hidden: tuple[int, ...] = (64, 64)
    lr: float = 1e-3
    warmup_frames: int = 0
    updates_per_frame: float = 1.0
    target_every: int = 64  # updates
    goal: float | None = None
    target: float = 1.5
    peers: tuple[str, ...] = ("sb3",)
    episodes: int = 10  # in the final evaluation
    compiled: bool = False
    eager_target: float | None = None  # with one, lightrl is also measured without compiling
    is_race: bool = False  # each library has its own defaults, until a greedy evaluation reaches the goal


PPO_EPOCHS, CORE_SIZE, BUFFER_SIZE = 4, 64, 100_000
RACE_SECONDS = 30  # after which a library has lost

_WITH_FLOOR = ("sb3", "floor")
_PPO = Work("ppo", "CartPole-v1", 8, 102_400, 128, 256, goal=300, target=3, peers=("sb3", "torchrl", "floor"))
_DQN = Work(
    "dqn", "CartPole-v1", 1, 30_720, 256, 64, (64, 64), 2.3e-3, 1024, 0.25, goal=100, target=3, peers=_WITH_FLOOR
)
_PENDULUM = Work("td3", "Pendulum-v1", 1, 5000, 8, 256, (256, 256), warmup_frames=504, goal=-1000)
_CHEETAH = replace(_PENDULUM, env="HalfCheetah-v5", frames=2504, goal=None, peers=_WITH_FLOOR, episodes=2)
_COLLECTING = Work("collect", "CartPole-v1", 8, 102_400, 128, target=5, peers=("torchrl",))

_TENSORS = Work("tensors", "Pendulums", 4096, 16 * 4096 * 24, 24, 4096 * 6, peers=("rsl_rl",), episodes=256)
_WITH_SBX = ("sbx", "sb3")
_PPO_ACROBOT = replace(_PPO, env="Acrobot-v1", frames=51_200, goal=None, peers=_WITH_SBX)
_DQN_ACROBOT = replace(_DQN, env="Acrobot-v1", frames=12_000, rollout_steps=4, lr=6e-4, goal=None, peers=_WITH_SBX)
_SAC_HOPPER = replace(_CHEETAH, method="sac", env="Hopper-v5", frames=1504, peers=("sbx",))  # sb3 is far slower
_FUNCTIONAL = {"env": "lightrl/Acrobot-v1", "peers": ("rejax",), "target": 1, "compiled": True}
_RACE = {"peers": ("sb3", "sbx"), "target": 1, "episodes": 20, "is_race": True}

LINES = {
    "ppo-functional": replace(_PPO_ACROBOT, frames=614_400, lr=5e-4, **_FUNCTIONAL),
    "dqn-functional": replace(_DQN_ACROBOT, frames=160_000, **_FUNCTIONAL),
    "ppo-acrobot": replace(_PPO_ACROBOT, compiled=True, eager_target=1.5, peers=(*_WITH_SBX, "envs")),
    "dqn-acrobot": replace(_DQN_ACROBOT, compiled=True, eager_target=1),
    "td3-hopper": replace(_SAC_HOPPER, method="td3", frames=1904, compiled=True),
    "sac-hopper": replace(_SAC_HOPPER, compiled=True, eager_target=1),
    "ppo-4096": replace(_TENSORS, compiled=True, eager_target=1),
    "ppo-8": _PPO,
    "ppo-64": replace(_PPO, num_envs=64, frames=327_680, batch_size=2048),
    "recurrent-ppo": replace(_PPO, method="lstm", frames=40_960, hidden=(), lr=3e-3, goal=50, target=5, peers=("sb3",)),
    "dqn-1": _DQN,
    "dqn-8": replace(_DQN, num_envs=8, rollout_steps=32),
    "td3-pendulum": _PENDULUM,
    "sac-pendulum": replace(_PENDULUM, method="sac"),
    "td3-halfcheetah": _CHEETAH,
    "sac-halfcheetah": replace(_CHEETAH, method="sac"),
    "ddqn-atari": Work("ddqn", "Breakout", 4, 3200, 16, 32, (), 1e-4, 640, 0.25, 250, peers=_WITH_FLOOR, episodes=0),
    # In a race, `rollout_steps` is the frames from one evaluation to the next.
    "ppo-race": Work("ppo", "CartPole-v1", 1, 100_000, 2048, goal=475, **_RACE),
    "dqn-race": Work("dqn", "Acrobot-v1", 1, 60_000, 4096, goal=-100, **_RACE),
    "sac-race": Work("sac", "Pendulum-v1", 1, 20_000, 512, goal=-200, **_RACE),
    "collect-8": _COLLECTING,
    "collect-64": replace(_COLLECTING, num_envs=64, frames=409_600),
}
