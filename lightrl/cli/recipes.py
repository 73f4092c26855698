"""List the recipes that ship with lightrl."""

from argparse import ArgumentParser, Namespace

from lightrl.config.shipped import find_recipe, headline, shipped_recipes


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="print this recipe's file, to start your own from")


def run(arguments: Namespace) -> None:
    if arguments.name is not None:
        print(find_recipe(arguments.name).read_text(encoding="utf-8"), end="")
        return
    recipes = shipped_recipes()
    width = max(map(len, recipes))
    for name, path in recipes.items():
        print(f"{name:<{width}}  {headline(path)}")
    print("\nNext: lightrl fit --recipe NAME")
