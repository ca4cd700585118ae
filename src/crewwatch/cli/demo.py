"""`crewwatch demo`."""

import argparse
import os
import signal
import sys

from crewwatch.cli.common import warn_if_given
from crewwatch.demo.show import perform

_INTRODUCTION = """\
A staged crew of four real workers: one is healthy, one gets killed, one loops and one hogs memory.
Beside it, a staged Claude Code job runs into a usage limit.
The daemon is the real one, with the memory limit lowered to 200MB. This takes about 25 seconds.
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", metavar="DIR", type=os.path.expanduser, help="where the report goes (default: a new temporary folder)"
    )


def run(args: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    warn_if_given("--config", args.config, "the demo has settings of its own")
    warn_if_given("--state-dir", args.state_dir, "the demo has a store of its own")
    print(_INTRODUCTION, flush=True)
    return perform(args.out)
