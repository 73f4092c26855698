"""Record episodes, as an .npz file with the agent's states, values and layers, or as a Minari data set."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from lightrl.cli import evaluate
from lightrl.cli.parsing import add_list_argument
from lightrl.errors import UsageError
from lightrl.storage import files


def add_arguments(parser: ArgumentParser) -> None:
    evaluate.add_play_arguments(parser, episodes=10)
    parser.add_argument("--out", required=True, metavar="FILE", help="ends in .npz, or is minari:ID")
    add_list_argument(parser, "--layers", "NAME", "also keep these modules, such as trunk.encoder")
    add_list_argument(parser, "--info-keys", "KEY", "also keep these entries of info")


def run(arguments: Namespace) -> None:
    is_minari, path = arguments.out.startswith("minari:"), Path(arguments.out).expanduser()
    if not is_minari and (path.suffix != ".npz" or not path.parent.is_dir()):
        raise UsageError(f"Cannot write {path}. Name minari:ID, or an .npz file in a folder that exists.")
    if is_minari and arguments.layers:
        raise UsageError("A Minari data set has no place for --layers. Record those to an .npz file.")

    from lightrl.algorithms import MultiAgent
    from lightrl.console.choosing import make_console
    from lightrl.data import array_log, minari_log
    from lightrl.envs.spaces import Spaces
    from lightrl.experiments import record_episodes
    from lightrl.loading import to_play

    name = arguments.out.removeprefix(minari_log.PREFIX)
    if is_minari:
        minari_log.require_unused(name)
    else:
        files.require_writable(path.parent)
    _, algorithm, task = evaluate.open_run(arguments)
    env, wanted = to_play(task), (arguments.episodes, arguments.layers, arguments.info_keys)
    is_team = isinstance(algorithm, MultiAgent)
    if is_minari and is_team:
        raise UsageError("A Minari data set holds a single agent's steps. Record a team to an .npz file.")
    if is_minari and isinstance(algorithm.spaces, Spaces):
        minari_log.require_storable(algorithm.spaces)
    arrays = record_episodes(algorithm, env, *wanted, greedy=not arguments.sample, seed=arguments.seed)
    prefixes = [f"{agent}/" for agent in algorithm.spaces.agents] if is_team else [""]
    prefixes = [each for each in prefixes if f"{each}valid" in arrays]
    steps = sum(arrays[f"{each}valid"].sum() for each in prefixes)
    mean = sum(arrays[f"{each}reward"].sum(1).mean() for each in prefixes) / len(prefixes)
    lines = [("episodes", f"{arguments.episodes:,}, with {steps:,} steps in all and a mean return of {mean:.4g}")]
    spaces, spec = algorithm.spaces if is_team else algorithm.problem.infer_spaces(env)[0], env.plain_spec()
    if is_minari:
        lines.append(("folder", str(minari_log.write_minari(name, arrays, spaces, spec, type(algorithm).__name__))))
    else:
        array_log.write_npz(path, arrays, spaces, None if spec is None else {"id": spec.id, "arguments": env.arguments})
        lines += [(key, f"{each.dtype} {list(each.shape)}") for key, each in arrays.items()]
    make_console(True).block(f"Wrote {arguments.out}", lines)
