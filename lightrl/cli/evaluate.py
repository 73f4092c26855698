"""Score a trained policy on fresh episodes."""

import json
import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from typing import Any

from lightrl.cli.parsing import add_wrapper_argument, parse_assignments, parse_count, with_wrappers
from lightrl.config import checks
from lightrl.errors import UsageError
from lightrl.runtime import text
from lightrl.storage import files, layout


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a checkpoint, or a run folder for its last one")
    parser.add_argument("--episodes", type=parse_count, default=20, metavar="N", help="default: 20")
    parser.add_argument("--seed", type=parse_count, default=0, metavar="N", help="of the episodes (default: 0)")
    add_change_arguments(parser)
    parser.add_argument("--video", metavar="FILE", help="also record a video of an episode, as a .gif or an .mp4")
    parser.add_argument("--sample", action="store_true", help="sample actions as in training, not the likeliest")
    parser.add_argument("--epsilon", type=float, metavar="P", help="the chance of a random action (default: the run's)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--trust", action="store_true", help="execute the run's copy of its recipe, for its own classes"
    )


def add_change_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--env", help="use this environment or data, not the run's own")
    parser.add_argument(
        "--set",
        action="extend",
        nargs="+",
        default=[],
        metavar="env.NAME=VALUE",
        help="change an argument of the environment",
    )
    add_wrapper_argument(parser)


def changed_run(stored: Any, arguments: Namespace) -> tuple[Any, Any]:
    """The algorithm and the task of a `StoredRun`, as the arguments change them."""
    changes: dict[str, dict[str, Any]] = {"env": {}, "algorithm": {}}
    for key, value in parse_assignments(arguments.set).items():
        part, _, name = key.partition(".")
        if not (name and (part == "env" or key in ("algorithm.max_elements", "algorithm.max_edges"))):
            raise UsageError(f"Here --set changes only the environment, as in --set env.{name or key}=..., not {key}.")
        changes[part][name] = value
    algorithm = stored.algorithm(**changes["algorithm"])
    env = stored.env() if arguments.env is None else algorithm.task(arguments.env)
    return algorithm, with_wrappers(env.replace(**changes["env"]) if changes["env"] else env, arguments.wrapper)


def run(arguments: Namespace) -> None:
    episodes, checkpoint = checks.whole("--episodes", arguments.episodes), layout.find_checkpoint(arguments.run)

    from lightrl.console.choosing import make_console
    from lightrl.engine import Engine
    from lightrl.envs import simulators
    from lightrl.experiments import record_video
    from lightrl.loading import StoredRun

    with (
        redirect_stdout(sys.stderr),
        simulators.one_of_each(),
    ):  # whatever an environment prints must stay out of the JSON
        stored = StoredRun(checkpoint, trust=arguments.trust)
        for notice in stored.notices:
            print(text.printable(notice))
        algorithm, env = changed_run(stored, arguments)
        if arguments.video is not None:
            if not hasattr(algorithm, "policy"):
                raise UsageError("This run has no policy to record. Leave out --video.")
            record_video(algorithm.policy, env, arguments.video, seed=arguments.seed, greedy=not arguments.sample)
            print(f"Wrote {arguments.video}")
        epsilon = {} if arguments.epsilon is None else {"eval_epsilon": arguments.epsilon}
        engine = Engine(seed=arguments.seed, **stored.evaluation_settings() | epsilon)
        results = engine.evaluate(algorithm, env, episodes=episodes, greedy=not arguments.sample)
    if arguments.json:
        print(json.dumps(files.finite(results)))
    else:
        title = f"{type(algorithm).__name__} on {env}, after {algorithm.clock.frames:,} frames"
        make_console(True).block(title, text.describe_results(results))
