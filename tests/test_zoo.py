"""IPPO and MAPPO on every game of PettingZoo and mpe2 that needs no ROM."""

from importlib import import_module

import numpy as np
import pytest
from helpers import Witness

pytest.importorskip("pettingzoo")
from ledger import learned_and_paid

from lightrl import Convolutions, Env, load_policy
from lightrl.algorithms import IPPO, MAPPO

SHORT = {"max_cycles": 6}
GAMES = {  # with the package that each needs, and arguments that shorten it
    "pettingzoo.classic.chess_v6": ("chess", {}),
    "pettingzoo.classic.connect_four_v3": ("pygame", {}),
    "pettingzoo.classic.go_v6": ("pygame", {"board_size": 5}),
    "pettingzoo.classic.hanabi_v5": ("pyspiel", {}),
    "pettingzoo.classic.leduc_holdem_v4": ("rlcard", {}),
    "pettingzoo.classic.rps_v2": ("pygame", SHORT),
    "pettingzoo.classic.texas_holdem_no_limit_v6": ("rlcard", {}),
    "pettingzoo.classic.texas_holdem_v4": ("rlcard", {"num_players": 3}),
    "pettingzoo.classic.tictactoe_v3": ("pygame", {}),
    "pettingzoo.butterfly.cooperative_pong_v6": ("pygame", SHORT),
    "pettingzoo.butterfly.knights_archers_zombies_v11": ("pygame", {"max_cycles": 40, "spawn_delay": 2}),
    "pettingzoo.butterfly.pistonball_v6": ("pymunk", {"n_pistons": 4, **SHORT}),
    "pettingzoo.sisl.multiwalker_v10": ("Box2D", {}),
    "pettingzoo.sisl.pursuit_v6": ("pygame", SHORT),
} | {
    f"mpe2.{name}": ("mpe2", SHORT)
    for name in (
        *("collect_treasure_v1", "simple_v3", "simple_adversary_v3", "simple_crypto_v3", "simple_formation_v2"),
        *("simple_line_v2", "simple_push_v3", "simple_reference_v3", "simple_speaker_listener_v4"),
        *("simple_spread_v4", "simple_tag_v4", "simple_world_comm_v3"),
    )
}
FORMS = [
    (name, form)
    for name in GAMES
    for form in ("env", "parallel_env")
    if form == "env" or ".classic." not in name or "rps" in name
]
TINY = {"hidden": (8,), "rollout_steps": 8, "batch_size": 64, "epochs": 1}


def game(name, form="env", **more):
    needs, arguments = GAMES[name]
    pytest.importorskip(needs)
    return Env(f"{name}:{form}", **arguments | more)


def test_no_game_is_missing():
    for needs, _ in GAMES.values():
        pytest.importorskip(needs)
    families = {f"pettingzoo.{name}": name for name in ("classic", "butterfly", "sisl")} | {"mpe2": "mpe"}
    found = [vars(import_module(f"{each}.all_modules"))[f"{name}_environments"] for each, name in families.items()]
    assert {module.__name__ for some in found for module in some.values()} == GAMES.keys()


@pytest.mark.parametrize(("name", "form"), FORMS)
def test_both_methods_train_and_only_contests_get_self_play(engine, name, form):
    is_contest = ".classic." in name and "hanabi" not in name
    env, settings = game(name, form), TINY
    if "pong" in name or "piston" in name:
        settings = TINY | {"encoder": Convolutions([(2, 16, 16)], 8)}
    for method in (IPPO, MAPPO):
        frames = 480 if "multiwalker" in name else 32  # until a walker falls
        trainer = engine(frames, num_envs=2, eval_every=frames, eval_episodes=2, eval_max_steps=60)
        summary = trainer.fit(method(**settings), env)
        assert summary["updates"] > 0 and np.isfinite(summary["evaluation"]["return_mean"])
        assert ("wins" in summary["evaluation"]) == is_contest
        if "chess" in name:  # random play is slow to give a mate, and once is enough
            settings = TINY | {"self_play": True}


@pytest.mark.parametrize(
    ("name", "form", "arguments"),
    [
        ("pettingzoo.classic.hanabi_v5", "env", {"players": 3}),
        ("pettingzoo.classic.rps_v2", "env", {}),
        ("pettingzoo.sisl.pursuit_v6", "env", {"shared_reward": False}),
        ("pettingzoo.sisl.multiwalker_v10", "env", {"terminate_on_fall": False, "max_cycles": 90}),
        ("pettingzoo.sisl.multiwalker_v10", "parallel_env", {"terminate_on_fall": False, "max_cycles": 90}),
        ("mpe2.simple_push_v3", "env", {}),
    ],
)
def test_agents_learn_from_the_sums_that_the_game_paid(engine, name, form, arguments):
    learned, paid = learned_and_paid(engine, MAPPO(**TINY, past_share=0), game(name, form, **arguments), 320)
    assert learned == pytest.approx(paid, abs=1e-3)


def test_hanabi_is_scored_by_the_cards_that_the_team_has_played(engine):
    env = game("pettingzoo.classic.hanabi_v5", colors=2, ranks=2, hand_size=2, max_life_tokens=5)
    trainer = engine(1024, num_envs=4, eval_every=1024, eval_episodes=8, callbacks=[seen := Witness()])
    results = trainer.fit(IPPO(**TINY, lr=1e-2), env)["evaluation"]
    assert results["return_mean"] == results["return/player_0"] == results["return/player_1"] > 0
    assert "wins" not in results and {each.total_reward for each in seen.episodes} <= {0, 1, 2, 3, 4}
    assert not load_policy(trainer.out).pool
