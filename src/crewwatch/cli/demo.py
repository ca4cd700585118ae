"""`crewwatch demo`."""

import argparse
import os
import signal
import sys

from crewwatch.cli.common import warn_if_given
from crewwatch.demo.show import perform

_INTRODUCTION = """\
The last half minute of a night, on a host with five staged jobs:

  nightly    exits 0 with its work in shop undone
  parser     is a loop that gets nowhere
  upgrades   is due in api, but its timer never fires
  website    is a pi-crew run that loses a worker
  triage     is healthy

The daemon is the real one, with its default limits. It says:
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", metavar="DIR", type=os.path.expanduser, help="where the report goes (default: a new temporary folder)"
    )


def run(args: argparse.Namespace) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    warn_if_given("--config", args.config, "the demo has settings of its own")
    warn_if_given("--state-dir", args.state_dir, "the demo has a store of its own")
    print(_INTRODUCTION, flush=True)
    perform(args.out)
