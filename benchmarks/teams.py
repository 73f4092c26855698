"""The cost of collecting from PettingZoo environments, over that of stepping them alone with actions already chosen.

python benchmarks/teams.py
"""

import statistics
import time

import torch

from lightrl import Env
from lightrl.algorithms import IPPO
from lightrl.collect.source import WorkerSpec
from lightrl.collect.team_collector import TeamCollector
from lightrl.envs.games import PettingZooAdapter
from lightrl.envs.teams import open_game
from lightrl.fast import switch

GAMES = (
    "mpe2.simple_spread_v4:parallel_env",
    "mpe2.simple_speaker_listener_v4:parallel_env",
    "pettingzoo.classic.tictactoe_v3:env",
    "pettingzoo.classic.connect_four_v3:env",
)


class Logged(PettingZooAdapter):
    def step(self, actions):
        self.log.append(actions)
        return super().step(actions)


def alone(env, log: list[dict], is_turn_based: bool) -> None:
    for actions in log:
        if not is_turn_based:
            env.step(actions)
        else:
            env.step(*actions.values())
            while env.agents and any(env.last()[2:4]):
                env.step(None)
        if not env.agents:
            env.reset()
            _ = is_turn_based and env.last()


def ratios(name: str) -> list[float]:
    team, env, found = IPPO(past_share=0), Env(name), []
    team.ensure_built(team.problem.infer_spaces(env)[0])
    collector = TeamCollector(team.policy, team.rollout_plan(), WorkerSpec(env, 0, 32, 0, 0, torch.device("cpu")))
    games, twins = collector.envs.games, [open_game(env) for _ in range(32)]
    for seed, (game, twin) in enumerate(zip(games, twins, strict=True)):
        game.__class__ = Logged
        twin.reset(seed)
    for _ in range(7):
        for game in games:
            game.log = []
        started = time.process_time()
        collector.rollout()
        collected = time.process_time()
        for game, twin in zip(games, twins, strict=True):
            alone(twin.env, game.log, twin.is_turn_based)
        found.append((collected - started) / (time.process_time() - collected))
    return found


if __name__ == "__main__":
    torch.set_num_threads(1)
    with switch.fast_paths(True):
        for name in GAMES:
            found = ratios(name)
            print(f"{name}: {statistics.median(found):.2f} x ({min(found):.2f} to {max(found):.2f}); the target is 1.5")
