"""Score a trained policy on fresh episodes."""

import json
import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout

from lightrl import checks, storage, text
from lightrl.cli.parsing import parse_count


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a checkpoint, or a run folder for its last one")
    parser.add_argument("--episodes", type=parse_count, default=20, metavar="N", help="default: 20")
    parser.add_argument("--seed", type=parse_count, default=0, metavar="N", help="of the episodes (default: 0)")
    parser.add_argument("--sample", action="store_true", help="sample actions as in training, not the likeliest")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--trust", action="store_true", help="execute the run's copy of its recipe, for its own classes"
    )


def run(arguments: Namespace) -> None:
    episodes, checkpoint = checks.whole("--episodes", arguments.episodes), storage.find_checkpoint(arguments.run)

    from lightrl.engine import Engine
    from lightrl.engine.console import make_console
    from lightrl.reopen import StoredRun

    with redirect_stdout(sys.stderr):  # whatever an environment prints must stay out of the JSON
        stored = StoredRun(checkpoint, trust=arguments.trust)
        for notice in stored.notices:
            print(notice)
        algorithm, env = stored.algorithm(), stored.env()
        engine = Engine(seed=arguments.seed, **stored.evaluation_settings())
        results = engine.evaluate(algorithm, env, episodes=episodes, greedy=not arguments.sample)
    if arguments.json:
        print(json.dumps(results))
    else:
        title = f"{type(algorithm).__name__} on {env}, after {algorithm.clock.frames:,} frames"
        make_console(True).block(title, text.describe_results(results))
