"""Score a trained policy on fresh episodes."""

import json
import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from typing import Any

from lightrl.cli import parsing
from lightrl.cli.parsing import parse_count, split_assignments, with_arguments, with_wrappers
from lightrl.config import checks
from lightrl.errors import UsageError
from lightrl.runtime import text
from lightrl.storage import files, layout


def add_play_arguments(parser: ArgumentParser, episodes: int) -> None:
    """Those that `record` and `analyze` have too."""
    parsing.add_run_arguments(parser)
    parser.add_argument("--episodes", type=parse_count, default=episodes, metavar="N", help=f"default: {episodes}")
    parser.add_argument("--seed", type=parse_count, default=0, metavar="N", help="of the episodes (default: 0)")
    parser.add_argument("--env", help="use this environment or data, not the run's own")
    parsing.add_list_argument(parser, "--set", "env.NAME=VALUE", "change the environment")
    parsing.add_wrapper_argument(parser)
    parser.add_argument("--sample", action="store_true", help="sample actions as in training, not the likeliest")


def add_arguments(parser: ArgumentParser) -> None:
    add_play_arguments(parser, episodes=20)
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
    with redirect_stdout(sys.stderr):  # whatever an environment prints must stay out of the JSON
        stored, algorithm, env = open_run(arguments)

        from lightrl.console.choosing import make_console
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
    if arguments.json:
        print(json.dumps(files.finite(results)))
    else:
        title = f"{type(algorithm).__name__} on {env}, after {algorithm.clock.frames:,} frames"
        make_console(True).block(title, text.describe_results(results))
