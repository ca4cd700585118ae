"""`crewwatch install`."""

import argparse
import getpass
import os
import re
import subprocess
import sys
from importlib import resources
from pathlib import Path

from crewwatch.config import loader
from crewwatch.core.errors import UsageError

_SYSTEM_UNITS = Path("/etc/systemd/system")
_CATALOG = Path("/usr/local/lib/systemd/catalog/crewwatch.catalog")
_SYSUSERS = Path("/etc/sysusers.d/crewwatch.conf")
_COMMAND = re.compile(r"(?m)^(?P<key>ExecStart|ExecReload)=/usr/bin/env crewwatch (?P<words>.*)$")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", action="store_true", help="a hardened unit for the whole machine; needs root")
    parser.add_argument("--subscriber", action="store_true", help="the unit of the central subscriber")
    parser.add_argument("--unit-dir", metavar="DIR", help="write the unit here instead")
    parser.add_argument("--print", action="store_true", help="print the unit, and write nothing")
    parser.add_argument("--catalog", action="store_true", help="only the text that `journalctl -x` shows; needs root")


def run(args: argparse.Namespace) -> None:
    if args.catalog:
        _install_catalog(args)
        return
    name = "crewwatch-subscriber" if args.subscriber else "crewwatch"
    named_settings = args.config or os.environ.get("CREWWATCH_CONFIG")
    chosen_settings = loader.config_path(named_settings) if named_settings else None
    unit = unit_text(name, chosen_settings, args.state_dir, system=args.system)
    if args.print:
        print(unit, end="")
        return
    if args.system:
        settings = chosen_settings or loader.SYSTEM_CONFIG
        usual_folder = _SYSTEM_UNITS
    else:
        settings = chosen_settings or loader.user_config()
        usual_folder = loader.user_config().parents[1] / "systemd/user"
    try:
        _write(Path(args.unit_dir or usual_folder) / f"{name}.service", unit)
        if settings.exists():
            print(f"Kept {settings}")
        else:
            _write(settings, shipped_file("config/config.toml"))
            settings.chmod(0o600)  # it will hold tokens
        if args.system and not (args.subscriber or args.unit_dir):
            _add_user()
    except PermissionError as error:
        advice = " Run this with sudo." if args.system else ""
        raise UsageError(f"No permission to write {error.filename}.{advice}") from None
    if args.subscriber:
        print(f"\nThe subscriber needs url under [mqtt] in {settings}, and an output such as [notify].")
    print("\nNext:", *_next_commands(name, system=args.system), sep="\n  ")
    if not _CATALOG.exists():
        print(f"\nTo have `journalctl -x` explain each alert:\n  sudo {own_command()} install --catalog")


def _add_user() -> None:
    _write(_SYSUSERS, shipped_file("systemd/crewwatch.sysusers"))
    # A running daemon's dynamic user has the same name, and would pass for the real one.
    variables = os.environ | {"SYSTEMD_NSS_DYNAMIC_BYPASS": "1"}
    if subprocess.run(["systemd-sysusers", str(_SYSUSERS)], env=variables, check=False).returncode:
        raise UsageError("`systemd-sysusers` could not add the user crewwatch. Its message is above.")


def _install_catalog(args: argparse.Namespace) -> None:
    if args.system or args.subscriber or args.unit_dir or args.config or args.state_dir:
        raise UsageError("--catalog writes no unit. Give it alone, or with --print.")
    text = shipped_file("systemd/crewwatch.catalog")
    if args.print:
        print(text, end="")
        return
    try:
        _write(_CATALOG, text)
    except PermissionError as error:
        raise UsageError(f"No permission to write {error.filename}. Run this with sudo.") from None
    if subprocess.run(["journalctl", "--update-catalog"], check=False).returncode:
        raise UsageError("`journalctl --update-catalog` failed. Its message is above.")


def _next_commands(name: str, *, system: bool) -> list[str]:
    if system:
        return [
            "sudo systemctl daemon-reload",
            f"sudo systemctl enable --now {name}",
            "sudo journalctl -t crewwatch -f",
        ]
    return [
        "systemctl --user daemon-reload",
        f"systemctl --user enable --now {name}",
        f"loginctl enable-linger {getpass.getuser()}   # keeps it running after you log out; it may need sudo",
        "journalctl --user -t crewwatch -f",
    ]


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and path.read_text() != text:
        backup = path.with_name(f"{path.name}.old")
        path.replace(backup)
        print(f"Moved the old one to {backup}")
    path.write_text(text)
    print(f"Wrote {path}")


def shipped_file(name: str) -> str:
    """Reads a file of the repository's top level. A wheel carries these inside the package."""
    packaged = resources.files("crewwatch") / "shipped" / name
    if packaged.is_file():
        return packaged.read_text()
    return (Path(__file__).parents[3] / name).read_text()


def unit_text(name: str, settings: Path | None, state_dir: str | None, *, system: bool) -> str:
    """The shipped unit, made to run this installation with these options."""
    options = ""
    if settings:
        options += f" --config {_argument(str(settings))}"
    if state_dir:
        if system:
            raise UsageError(f"The system unit can write only to /var/lib/{name}. Leave out --state-dir.")
        options += f" --state-dir {_argument(os.path.abspath(state_dir))}"
    text = shipped_file(f"systemd/{'system' if system else 'user'}/{name}.service")
    return _COMMAND.sub(lambda shipped: f"{shipped['key']}={own_command()} {shipped['words']}{options}", text)


def own_command() -> str:
    script = Path(sys.executable).with_name("crewwatch")
    return _quoted(str(script)) if script.exists() else f"{_quoted(sys.executable)} -m crewwatch"


def _argument(word: str) -> str:
    """systemd expands variables in arguments, though not in the program's path."""
    return _quoted(word.replace("$", "$$"))


def _quoted(word: str) -> str:
    """One word of a command line, safe from systemd's specifiers and its splitting."""
    word = word.replace("%", "%%")
    if re.fullmatch(r"[\w@%+=:,./$-]+", word):
        return word
    escaped = word.replace("\\", "\\\\").replace('"', '\\"')
    return f'"{escaped}"'
