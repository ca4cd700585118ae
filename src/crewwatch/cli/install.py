"""`crewwatch install`."""

import argparse
import getpass
import os
import re
import sys
from importlib import resources
from pathlib import Path

from crewwatch.config import loader
from crewwatch.core.errors import UsageError

_SYSTEM_UNITS = Path("/etc/systemd/system")
_UNIT = "crewwatch.service"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", action="store_true", help="one hardened daemon for every user's runs; needs root")
    parser.add_argument("--unit-dir", metavar="DIR", help="write the unit here instead")
    parser.add_argument("--print", action="store_true", help="print the unit, and write nothing")


def run(args: argparse.Namespace) -> None:
    usual = loader.SYSTEM_CONFIG if args.system else loader.user_config()
    args.config = args.config or os.environ.get("CREWWATCH_CONFIG")
    settings = (args.config and loader.config_path(args.config)) or usual
    unit = _unit(args, settings)
    if args.print:
        print(unit, end="")
        return
    folder = Path(args.unit_dir or (_SYSTEM_UNITS if args.system else loader.user_config().parents[1] / "systemd/user"))
    try:
        _write(folder / _UNIT, unit)
        if settings.exists():
            print(f"Kept {settings}")
        else:
            _write(settings, _shipped("config/config.toml"))
            settings.chmod(0o600)  # it will hold tokens
    except PermissionError as error:
        raise UsageError(f"No permission to write {error.filename}.{' Run this with sudo.' * args.system}") from None
    control = "sudo systemctl" if args.system else "systemctl --user"
    commands = [f"{control} daemon-reload", f"{control} enable --now crewwatch"]
    if not args.system:
        commands.append(f"loginctl enable-linger {getpass.getuser()}   # keeps it running after you log out")
    commands += [f"{'sudo ' * args.system}journalctl{' --user' * (not args.system)} -t crewwatch -f"]
    print("\nNext:", *commands, sep="\n  ")


def _shipped(name: str) -> str:
    """A file of the repository's top level, which a wheel carries inside the package."""
    packaged = resources.files("crewwatch") / "shipped" / name
    return (packaged if packaged.is_file() else Path(__file__).parents[3] / name).read_text()


def _unit(args: argparse.Namespace, settings: Path) -> str:
    script = Path(sys.executable).with_name("crewwatch")
    words = [str(script)] if script.exists() else [sys.executable, "-m", "crewwatch"]
    words += ["watch", *(["--config", str(settings)] if args.config else [])]
    if args.state_dir:
        if args.system:
            raise UsageError("The system unit can write only to /var/lib/crewwatch. Leave out --state-dir.")
        words += ["--state-dir", os.path.abspath(args.state_dir)]
    command = " ".join(_quoted(word, program=not index) for index, word in enumerate(words))
    text = _shipped(f"systemd/{'system' if args.system else 'user'}/{_UNIT}")
    return re.sub(r"(?m)^ExecStart=.*$", lambda _: f"ExecStart={command}", text)


def _quoted(word: str, *, program: bool) -> str:
    """systemd expands specifiers everywhere, and variables in arguments."""
    word = word.replace("%", "%%") if program else word.replace("%", "%%").replace("$", "$$")
    return word if re.fullmatch(r"[\w@%+=:,./$-]+", word) else '"' + re.sub(r'(["\\])', r"\\\1", word) + '"'


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and path.read_text() != text:
        path.replace(backup := path.with_name(f"{path.name}.old"))
        print(f"Moved the old one to {backup}")
    path.write_text(text)
    print(f"Wrote {path}")
