"""`crewwatch digest`."""

import argparse
import os

from crewwatch.cli.common import add_json, print_json, progress, settings_of, warn, warn_if_given
from crewwatch.core.errors import UsageError
from crewwatch.core.text import flat
from crewwatch.core.units import plural
from crewwatch.queries import digest
from crewwatch.reports.digest import write
from crewwatch.reports.safe import OutputFolder
from crewwatch.sources.registry import PLACES

_TOP = 3


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help=PLACES)
    parser.add_argument("name", metavar="RUN", nargs="?", help="only this run: its name or a unique part of it")
    parser.add_argument("--out", metavar="DIR", type=os.path.expanduser, required=True, help="the folder to write to")
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    warn_if_given("--state-dir", args.state_dir, "a digest is made from the runs' own files")
    if os.path.exists(args.path) and os.path.realpath(args.out) == os.path.realpath(args.path):
        raise UsageError("--out is the folder being read, which a digest leaves untouched. Give another.")
    scope, found = digest.read(args.path, args.name, settings_of(args), progress, warn)
    result = write(OutputFolder(args.out), scope, found)
    for name, reason in result.unreadable.items():
        warn(f"{name}: {reason}")
    if args.json:
        print_json(result._asdict())
        return
    errors = plural(result.summary["total"], "error")
    print(f"{plural(result.runs, 'run')}, {len(result.unreadable)} unreadable, {errors}.")
    for group in result.summary["topSignatures"][:_TOP]:
        parts = (group["outcome"], group["sourcePathPattern"], flat(group["exemplar"]["body"], 80))
        print(f"{group['count']:>5} {flat(': '.join(filter(None, parts)), 150)}")
    print(flat(f"Wrote index.csv, errors.md and errors.json in {args.out}", 1000))
