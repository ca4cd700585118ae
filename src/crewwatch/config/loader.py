"""Reading settings: flags beat `CREWWATCH_*` variables, which beat the file."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

from crewwatch.config import values
from crewwatch.config.model import SECRET_KEYS, HostOffline, Section, Settings
from crewwatch.core.alerting.catalog import Overrides
from crewwatch.core.alerting.labels import MOST_LABELS, fault_in
from crewwatch.core.alerting.policy import PARSERS, parse_severity
from crewwatch.core.errors import UsageError, did_you_mean
from crewwatch.core.jobs.naming import DeclaredJob
from crewwatch.core.model.facts import Duties
from crewwatch.core.text import saved_text
from crewwatch.core.units import parse_duration
from crewwatch.sources.prices import Price
from crewwatch.sources.registry import CATALOG
from crewwatch.system import fs
from crewwatch.system.folders import home_folder

SYSTEM_CONFIG = Path("/etc/crewwatch/config.toml")
_SECTIONS: dict[str, Any] = {
    name: kind for name, kind in Settings.__annotations__.items() if kind in Section.__subclasses__()
}
_JOB_KEYS: dict[str, Callable[[object], Any]] = {
    "folder": values.path,
    "unit": values.unit,
    "source": values.source,
    "every": values.every,
    "cron": values.cron,
    "on_calendar": values.on_calendar,
    "grace": parse_duration,
    "max_duration": values.seconds,
    "produces": values.file_pattern,
    "commits": values.flag,
}


class Flag(NamedTuple):
    """An option on the command line that stands for a setting."""

    name: str
    value: object


def user_config() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or home_folder() / ".config", "crewwatch/config.toml")


def config_path(given: str | None = None) -> Path | None:
    """The settings file in force. One that was named need not exist; loading it then fails."""
    if named := given or os.environ.get("CREWWATCH_CONFIG"):
        return Path(os.path.expanduser(named)).absolute()
    if os.path.exists(user_config()):
        return user_config()
    # The system daemon's file may be closed to other users, who then go without.
    return SYSTEM_CONFIG if _opens(SYSTEM_CONFIG) else None


def _opens(path: Path) -> bool:
    try:
        path.open().close()
    except OSError:
        return False
    return True


def load(path: Path | None, flags: Mapping[str, Flag] | None = None) -> Settings:
    """`flags` are by setting, such as `mqtt.url`. Raises UsageError, naming the file, the key and the fix."""
    document = _read(path) if path else {}
    origin = str(path)
    folder = path.parent if path else Path.cwd()
    _check_keys(document, [*_SECTIONS, "rules", "roots", "prices", "labels", "jobs"], origin, "")
    if isinstance(document.get("roots"), list | str):
        raise UsageError(f"{origin}: the list of roots is watch.roots. Write [watch] on the line above it.")
    sections = {}
    for name, section in _SECTIONS.items():
        table = _table(document.get(name, {}), origin, name)
        parsers = {key: hint.__metadata__[0] for key, hint in get_type_hints(section, include_extras=True).items()}
        _check_keys(table, parsers, origin, f"{name}.")
        parsed = {}
        for key, parse in parsers.items():
            variable = f"CREWWATCH_{name}_{key}".upper()
            if key in table:
                parsed[key] = _parse(parse, table[key], origin, f"{name}.{key}", folder)
            if os.environ.get(variable):
                parsed[key] = _parse(parse, os.environ[variable], variable, f"{name}.{key}")
            if flags and (flag := flags.get(f"{name}.{key}")):
                parsed[key] = _parse(parse, flag.value, flag.name, f"{name}.{key}")
        sections[name] = section(**parsed)
    roots = {}
    root_labels = {}
    for root, table in _table(document.get("roots", {}), origin, "roots").items():
        at = f'roots."{root}"'
        _check_keys(_table(table, origin, at), ["rules", "labels"], origin, f"{at}.")
        folder_or_pattern = fs.realpath(_parse(values.path, root, origin, at, folder))
        roots[folder_or_pattern] = _rules(table.get("rules", {}), origin, f"{at}.rules")
        root_labels[folder_or_pattern] = _labels(table.get("labels", {}), origin, f"{at}.labels")
    rules = dict(_table(document.get("rules", {}), origin, "rules"))
    host_offline = _host_offline(rules.pop("host_offline", {}), origin)
    return Settings(
        **sections,
        host_offline=host_offline,
        labels=_labels(document.get("labels", {}), origin, "labels"),
        root_labels=root_labels,
        rules=_rules(rules, origin, "rules"),
        roots=roots,
        prices=_prices(document.get("prices", {}), origin),
        jobs=_jobs(document.get("jobs", {}), origin, folder),
    )


def _jobs(value: object, origin: str, folder: Path) -> tuple[DeclaredJob, ...]:
    jobs: dict[tuple[str, str, str], DeclaredJob] = {}
    for name, table in _table(value, origin, "jobs").items():
        if not isinstance(table, dict):
            raise UsageError(f"{origin}: a job needs a name. Write a heading such as [jobs.nightly] above {name}.")
        job = _job(name, table, origin, folder)
        twin = jobs.setdefault((job.folder, job.unit, job.source), job)
        if twin is not job:
            raise UsageError(
                f"{origin}: jobs.{twin.name} and jobs.{name} select the same runs. "
                "Give each its own folder, unit or source."
            )
    return tuple(jobs.values())


def _job(name: str, table: dict[str, Any], origin: str, folder: Path) -> DeclaredJob:
    at = f"jobs.{name}"
    if not re.fullmatch(r"\w[\w.@-]{0,79}", name):
        raise UsageError(
            f"{origin}: bad name {name!r} for a job. Use letters, digits and dashes, as in [jobs.nightly]."
        )
    _check_keys(table, _JOB_KEYS, origin, f"{at}.")
    given = {key: _parse(_JOB_KEYS[key], item, origin, f"{at}.{key}", folder) for key, item in table.items()}
    if given.keys().isdisjoint({"folder", "unit", "source"}):
        raise UsageError(f'{origin}: {at} selects no runs. Give it a folder, unit or source, as in folder = "~/shop".')
    if "folder" in given:
        given["folder"] = fs.realpath(given["folder"])
    schedules = {key: given.pop(key) for key in ("every", "cron", "on_calendar") if key in given}
    if len(schedules) > 1:
        raise UsageError(f'{origin}: {at} has {" and ".join(schedules)}. Keep one schedule, as in every = "24h".')
    if "grace" in given and not schedules and "unit" not in given:
        raise UsageError(f'{origin}: {at}.grace needs a schedule. Add one, as in every = "24h".')
    duties: dict[str, Any] = {key: given.pop(key) for key in ("produces", "commits", "max_duration") if key in given}
    if duties.get("produces") or duties.get("commits"):
        duties["folder"] = given.get("folder", "")
    return DeclaredJob(name, **given, schedule=next(iter(schedules.values()), None), duties=Duties(**duties))


def _labels(value: object, origin: str, at: str) -> dict[str, str]:
    labels = _table(value, origin, at)
    if len(labels) > MOST_LABELS:
        raise UsageError(f"{origin}: {at} has {len(labels)} labels. Keep to {MOST_LABELS}.")
    for name, text in labels.items():
        if fault := fault_in(name, text):
            raise UsageError(f"{origin}: bad label {at}.{name}: {fault}.")
    return labels


def _host_offline(value: object, origin: str) -> HostOffline:
    at = "rules.host_offline"
    table = _table(value, origin, at)
    parsers: dict[str, Callable[[object], Any]] = {
        "enabled": values.flag,
        "severity": parse_severity,
        "after": parse_duration,
    }
    _check_keys(table, parsers, origin, f"{at}.")
    return HostOffline(**{key: _parse(parsers[key], item, origin, f"{at}.{key}") for key, item in table.items()})


def _prices(value: object, origin: str) -> dict[str, Price]:
    prices = {}
    for model, given in _table(value, origin, "prices").items():
        at = f'prices."{model}"'
        table = _table(given, origin, at)
        if any(isinstance(item, dict) for item in table.values()):
            raise UsageError(f'{origin}: a model\'s name that has a dot needs quotes, as in [prices."gpt-5.5"].')
        _check_keys(table, ["input", "output", "cache_read", "cache_write"], origin, f"{at}.")
        if not table.keys() >= {"input", "output"}:
            raise UsageError(f"{origin}: {at} needs both input and output, in dollars per million tokens.")
        prices[model] = Price(**{key: _parse(values.dollars, table[key], origin, f"{at}.{key}") for key in table})
    return prices


def _read(path: Path) -> dict[str, Any]:
    import tomllib

    try:
        data = path.read_bytes()
        return tomllib.loads(saved_text(data).replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}. Check the path and its permissions.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}: line {line} is not UTF-8. Save the file as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        advice = 'Text needs quotes, as in model = "2m".'
        if "Cannot declare" in str(error):
            advice = "The file already has that section: put these keys under its first heading."
        elif "Cannot overwrite" in str(error):
            advice = "That key is already set above: keep one of the two."
        raise UsageError(f"{path}: not valid TOML: {error}. {advice}") from None


def _table(value: object, origin: str, at: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(f"{origin}: {at} must be a section. Write [{at}] on a line of its own, above its keys.")
    return value


def _check_keys(table: Iterable[str], known: Iterable[str], origin: str, at: str) -> None:
    for key in table:
        if key not in known:
            fix = did_you_mean(key.lower(), known, at) or f"Choose from: {', '.join(known)}."
            raise UsageError(f"{origin}: unknown key {at}{key}. {fix}")


def _parse(parse: Callable[[object], Any], value: object, origin: str, key: str, folder: Path | None = None) -> Any:
    """Relative paths start at `folder`, which is the settings file's, or else the working directory."""
    try:
        parsed = parse(value)
    except ValueError as error:
        shown = "" if key.rpartition(".")[2] in SECRET_KEYS else f" {value!r}"
        raise UsageError(f"{origin}: bad value{shown} for {key}: {error}.") from None
    if parse is values.path:
        return os.path.abspath(os.path.join(folder or "", parsed))
    if parse is values.command and parsed and "/" in parsed[0]:
        return (os.path.abspath(os.path.join(folder or "", parsed[0])), *parsed[1:])
    if parse is values.paths:
        return tuple(os.path.abspath(os.path.join(folder or "", item)) for item in parsed)
    return parsed


def _rules(value: object, origin: str, at: str) -> Overrides:
    rules = _table(value, origin, at)
    _check_keys(rules, CATALOG.rules, origin, f"{at}.")
    checked = {}
    for name, table in rules.items():
        parsers: dict[str, Callable[[object], Any]] = {"enabled": values.flag, "severity": parse_severity}
        parsers |= {key: PARSERS[limit.type] for key, limit in CATALOG.rules[name].limits.items()}
        _check_keys(_table(table, origin, f"{at}.{name}"), parsers, origin, f"{at}.{name}.")
        checked[name] = {key: _parse(parsers[key], item, origin, f"{at}.{name}.{key}") for key, item in table.items()}
    return checked
