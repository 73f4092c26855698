"""Score a trained policy, or a baseline, on fresh episodes."""

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from typing import Any

from lightrl.aliases import Results
from lightrl.cli import parsing
from lightrl.cli.parsing import parse_count, split_assignments, with_arguments, with_wrappers
from lightrl.config import checks, user_code
from lightrl.errors import UsageError
from lightrl.runtime import text
from lightrl.storage import files, layout


def add_play_arguments(parser: ArgumentParser, episodes: int, also: str = "") -> None:
    """Those that `record` and `analyze` have too."""
    parsing.add_run_arguments(parser, also)
    parser.add_argument("--episodes", type=parse_count, default=episodes, metavar="N", help=f"default: {episodes}")
    parser.add_argument("--seed", type=parse_count, default=0, metavar="N", help="of the episodes (default: 0)")
    parser.add_argument("--env", help="use this environment or data, not the run's own")
    parsing.add_list_argument(parser, "--set", "env.NAME=VALUE", "change the environment")
    parsing.add_wrapper_argument(parser)
    parser.add_argument("--sample", action="store_true", help="sample actions as in training, not the likeliest")


def add_arguments(parser: ArgumentParser) -> None:
    add_play_arguments(parser, episodes=20, also="; or a baseline: file.py:function, module:function or random")
    parser.add_argument("--out", metavar="DIR", help="keep a baseline's score there, for `lightrl report` to draw")
    parser.add_argument("--video", metavar="FILE", help="also record a video of an episode, as a .gif or an .mp4")
    parser.add_argument("--epsilon", type=float, metavar="P", help="the chance of a random action (default: the run's)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def open_run(arguments: Namespace) -> tuple[Any, Any, Any]:
    """The `StoredRun`, with its algorithm and its task as the arguments change them."""
    arguments.episodes = checks.whole("--episodes", arguments.episodes)
    checkpoint = layout.find_checkpoint(arguments.run)
    arguments.seed = checks.whole("--seed", arguments.seed, 0)
    changes: dict[str, dict[str, str]] = {"env": {}, "algorithm": {}}
    for key, value in split_assignments(arguments.set).items():
        part, _, name = key.partition(".")
        if not (name and (part == "env" or key in ("algorithm.max_elements", "algorithm.max_edges"))):
            raise UsageError(f"Here --set changes only the environment, as in --set env.{name or key}=..., not {key}.")
        changes[part][key if part == "env" else name] = value

    from lightrl.loading import StoredRun

    stored = StoredRun(checkpoint, trust=arguments.trust)
    for notice in stored.notices:
        print(text.printable(notice))
    algorithm = stored.algorithm(**{name: parse_count(count) for name, count in changes["algorithm"].items()})
    env = stored.env_to_score() if arguments.env is None else algorithm.problem.task(arguments.env)
    return stored, algorithm, with_wrappers(with_arguments(env, changes["env"]), arguments.wrapper)


def run(arguments: Namespace) -> None:
    is_baseline = (arguments.run == "random" or user_code.is_name(arguments.run)) and not os.path.exists(arguments.run)
    with redirect_stdout(sys.stderr):  # whatever an environment prints must stay out of the JSON
        title, results = _score_baseline(arguments) if is_baseline else _score_run(arguments)

        from lightrl.console.choosing import make_console

    if arguments.json:
        print(json.dumps(files.finite(results)))
    else:
        make_console(True).block(title, text.describe_results(results))


def _score_baseline(arguments: Namespace) -> tuple[str, Results]:
    if arguments.env is None:
        raise UsageError("A baseline needs --env, as in lightrl eval random --env CartPole-v1.")
    if arguments.video is not None or arguments.sample:
        raise UsageError("--video and --sample are for a trained policy. Leave them out.")
    texts = split_assignments(arguments.set)
    if others := [key for key in texts if not key.startswith("env.")]:
        raise UsageError(f"Here --set changes only the environment, as in --set env.NAME=..., not {others[0]}.")
    episodes, seed = checks.whole("--episodes", arguments.episodes), checks.whole("--seed", arguments.seed, 0)

    from lightrl import Engine, Env
    from lightrl.experiments import evaluate_baseline

    function = arguments.run if arguments.run == "random" else user_code.load_named(arguments.run)
    env = with_wrappers(with_arguments(Env(arguments.env), texts), arguments.wrapper)
    engine, title = (
        Engine(seed=seed, eval_episodes=episodes, eval_epsilon=arguments.epsilon),
        f"{arguments.run} on {env}",
    )
    if arguments.out is None:
        return title, engine.evaluate(function, env)
    return title, evaluate_baseline(function, env, out=arguments.out, engine=engine)


def _score_run(arguments: Namespace) -> tuple[str, Results]:
    if arguments.out is not None:
        raise UsageError(
            "--out keeps the score of a baseline, such as file.py:function. A run has its own. Leave it out."
        )
    stored, algorithm, env = open_run(arguments)

    from lightrl.engine import Engine
    from lightrl.envs import simulators
    from lightrl.experiments import record_video

    if arguments.video is not None and not hasattr(algorithm, "policy"):
        raise UsageError("This run has no policy to record. Leave out --video.")
    epsilon = {} if arguments.epsilon is None else {"eval_epsilon": arguments.epsilon}
    engine = Engine(seed=arguments.seed, **stored.evaluation_settings() | epsilon)
    with simulators.one_of_each():
        results = engine.evaluate(algorithm, env, episodes=arguments.episodes, greedy=not arguments.sample)
        if arguments.video is not None:  # afterwards, or a simulator would be made with the video's single row
            record_video(algorithm.policy, env, arguments.video, seed=arguments.seed, greedy=not arguments.sample)
            print(f"Wrote {arguments.video}")
    return f"{type(algorithm).__name__} on {env}, after {algorithm.clock.frames:,} frames", results
