"""`crewwatch completion`."""

import argparse

import shtab

from crewwatch.cli import build_parser


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", metavar="SHELL", choices=["bash", "zsh"], help="bash or zsh")


def run(args: argparse.Namespace) -> None:
    parser = build_parser()
    _complete_paths(parser)
    print(shtab.complete(parser, shell=args.shell))


def _complete_paths(parser: argparse.ArgumentParser) -> None:
    """An option's placeholder says whether it takes a path. argparse has no public list of options."""
    completers = {"FILE": shtab.FILE, "PATH": shtab.FILE, "DIR": shtab.DIRECTORY}
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for command in action.choices.values():
                _complete_paths(command)
        elif action.metavar in completers:
            action.complete = completers[action.metavar]  # type: ignore[attr-defined]
