"""Write a trained policy as an ONNX or torch.export file."""

from argparse import ArgumentParser, Namespace

from lightrl.cli.parsing import add_run_arguments
from lightrl.storage import layout


def add_arguments(parser: ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--out", required=True, metavar="FILE", help="ends in .onnx, or in .pt2 for torch.export")


def run(arguments: Namespace) -> None:
    checkpoint = layout.find_checkpoint(arguments.run)

    from lightrl.console.choosing import make_console
    from lightrl.experiments import export

    written = export(checkpoint, arguments.out, trust=arguments.trust)
    for path, signature in ({arguments.out: written} if "inputs" in written else written).items():
        lines = []
        for side, tensors in signature.items():
            label = side.removesuffix("s")
            lines += [(label, f"{name}: {dtype} {list(shape)}") for name, (shape, dtype) in tensors.items()]
        make_console(True).block(f"Wrote {path}", lines)
