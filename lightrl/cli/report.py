"""Compare runs over their seeds: tables, figures and one HTML page."""

from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", metavar="DIR", help="run folders, or folders that hold them")
    parser.add_argument("--out", metavar="DIR", help="where report.html goes (default: the first DIR)")
    scale = "a CSV file of task,low,high: the scores that count as 0 and 1 (default: random play and the best setting)"
    parser.add_argument("--references", metavar="FILE", help=scale)


def run(arguments: Namespace) -> None:
    from lightrl.experiments import report

    report(*arguments.folders, out=arguments.out, references=arguments.references)
