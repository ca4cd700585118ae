"""`crewwatch rules`."""

import argparse
import os
from collections.abc import Iterator

from crewwatch import config
from crewwatch.cli.common import add_json, print_json
from crewwatch.core.causes import CAUSES
from crewwatch.core.policy import RuleSet, Tuned
from crewwatch.core.units import duration, size


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--root", metavar="PATH", help="as they apply to this root")
    parser.add_argument("--markdown", action="store_true", help="print the reference tables of the manual")
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    policy = config.load(config.config_path(args.config)).policy()
    rules = policy.rules(os.path.realpath(os.path.expanduser(args.root)) if args.root else "")
    ordered = sorted(rules.all.values(), key=lambda tuned: tuned.rule.name)
    if args.json:
        print_json([_as_json(tuned) for tuned in ordered])
    elif args.markdown:
        print("\n".join(reference(rules)))
    else:
        from crewwatch.reports import terminal

        table = terminal.columns("RULE", "SEVERITY", "LIMITS AND MEANING", wrap=["LIMITS AND MEANING"])
        for tuned in ordered:
            grade = (tuned.severity or tuned.rule.severity) if tuned.enabled else "off"
            limits = terminal.plain(" ".join(f"{name}={_shown(tuned, name)}" for name in tuned.limits), "cyan")
            text = limits.append("\n" * bool(tuned.limits)).append(tuned.rule.description, "default")
            table.add_row(tuned.rule.name, terminal.plain(grade, terminal.STYLES.get(grade, "dim")), text)
        terminal.show([table])


def _as_json(tuned: Tuned) -> dict[str, object]:
    rule = tuned.rule
    return {
        "name": rule.name,
        "kind": rule.kind,
        "severity": tuned.severity or rule.severity,
        "enabled": tuned.enabled,
        "limits": tuned.limits,
        "description": rule.description,
    }


def _shown(tuned: Tuned, name: str) -> str:
    value, kind = tuned.limits[name], tuned.rule.limits[name].type
    return duration(value) if kind == "duration" else size(value) if kind == "size" else str(value).removesuffix(".0")


def reference(rules: RuleSet) -> Iterator[str]:
    """The manual's tables of rules and causes."""
    yield from ("## Reference", "", "| Rule | Kind | Severity | Fires when | Limits |", "|---|---|---|---|---|")
    for name, tuned in sorted(rules.all.items()):
        rule = tuned.rule
        limits = "<br>".join(f"`{key}` {_shown(tuned, key)}: {limit.meaning}" for key, limit in rule.limits.items())
        yield f"| `{name}` | {rule.kind} | {tuned.severity or rule.severity} | {rule.description} | {limits} |"
    yield from ("", "## Causes", "", "| Cause | Effect | On | Within the |", "|---|---|---|---|")
    for cause in CAUSES:
        causes, effects = (", ".join(f"`{name}`" for name in names) for names in (cause.causes, cause.effects))
        action = "mutes" if cause.action == "mute" else "lowers to medium"
        yield f"| {causes}{', once high' * cause.only_high} | {action} | {effects} | {cause.reach} |"
