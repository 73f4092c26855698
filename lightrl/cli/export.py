"""Write a trained policy as an ONNX or torch.export file."""

from argparse import ArgumentParser, Namespace

from lightrl.storage import layout


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a checkpoint, or a run folder for its last one")
    parser.add_argument("--out", required=True, metavar="FILE", help="ends in .onnx, or in .pt2 for torch.export")
    parser.add_argument(
        "--trust", action="store_true", help="execute the run's copy of its recipe, for its own classes"
    )


def run(arguments: Namespace) -> None:
    checkpoint = layout.find_checkpoint(arguments.run)

    from lightrl.console.choosing import make_console
    from lightrl.experiments import export

    written = export(checkpoint, arguments.out, trust=arguments.trust)
    for path, signature in ({arguments.out: written} if "inputs" in written else written).items():
        lines = [
            (side.removesuffix("s"), f"{name}: {dtype} {list(shape)}")
            for side, tensors in signature.items()
            for name, (shape, dtype) in tensors.items()
        ]
        make_console(True).block(f"Wrote {path}", lines)
