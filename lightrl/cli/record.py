"""Record episodes, with the agent's states, values and layers, as an .npz file."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from lightrl.cli import evaluate
from lightrl.errors import UsageError
from lightrl.storage import files


def add_arguments(parser: ArgumentParser) -> None:
    evaluate.add_play_arguments(parser, episodes=10)
    parser.add_argument("--out", required=True, metavar="FILE", help="ends in .npz")
    for flag, name, what in (
        ("--layers", "NAME", "modules, such as trunk.encoder"),
        ("--info-keys", "KEY", "entries of info"),
    ):
        parser.add_argument(flag, action="extend", nargs="+", default=[], metavar=name, help=f"also keep these {what}")


def run(arguments: Namespace) -> None:
    if (path := Path(arguments.out).expanduser()).suffix != ".npz" or not path.parent.is_dir():
        raise UsageError(f"Cannot write {path}. Name an .npz file in a folder that exists.")
    _, algorithm, env = evaluate.open_run(arguments)

    import numpy as np

    from lightrl.console.choosing import make_console
    from lightrl.experiments import record_episodes

    wanted = arguments.episodes, arguments.layers, arguments.info_keys
    arrays = record_episodes(algorithm, env, *wanted, greedy=not arguments.sample, seed=arguments.seed)
    with files.replacing(path) as draft, draft.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)
    make_console(True).block(
        f"Wrote {path}", [(name, f"{each.dtype} {list(each.shape)}") for name, each in arrays.items()]
    )
