"""`crewwatch reload`."""

import argparse

from crewwatch.cli.common import daemon_state_of
from crewwatch.daemon import control


def configure(_: argparse.ArgumentParser) -> None:
    """It has only the options that every command has."""


def run(args: argparse.Namespace) -> None:
    control.reload(daemon_state_of(args))
    print("The daemon has reloaded the settings file that it was started with.")
