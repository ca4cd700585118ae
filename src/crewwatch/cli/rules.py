"""`crewwatch rules`."""

import argparse
import os
from collections.abc import Iterable

from crewwatch import config
from crewwatch.cli.common import add_json, print_json, warn, warn_if_given
from crewwatch.cli.filters import check_rule
from crewwatch.core.alerting.policy import ConfiguredRule, Policy
from crewwatch.core.errors import UsageError
from crewwatch.core.rules.base import LimitType
from crewwatch.core.units import duration, size
from crewwatch.sources.registry import CATALOG


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", nargs="?", help="explain this one rule")
    parser.add_argument("--source", choices=list(CATALOG.frameworks), help="as they apply to this agent")
    parser.add_argument("--root", metavar="PATH", help="as they apply to this folder")
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    warn_if_given("--state-dir", args.state_dir, "the rules come from the settings alone")
    settings = config.load(config.config_path(args.config))
    for warning in settings.warnings():
        warn(warning)
    policy = settings.policy()
    root = os.path.realpath(os.path.expanduser(args.root)) if args.root else ""
    rules = policy.rules(root, args.source or "").all
    notices = settings.notices()
    if args.name:
        check_rule(args.name)
        rules = rules | notices
        if args.name not in rules:
            sources = ", ".join(CATALOG.sources_of(args.name))
            raise UsageError(f"{args.name} does not apply to {args.source}. It is for {sources}.")
        rules = {args.name: rules[args.name]}
    if args.json:
        print_json([_as_json(rules[name]) for name in sorted(rules)])
    elif args.name in notices:
        _explain_notice(notices[args.name])
    elif args.name:
        _explain(rules[args.name], policy, root, args.source)
    else:
        _list(rules.values() if args.source else [*rules.values(), *notices.values()])
        if not args.source:
            print("\nSome defaults differ by agent. `crewwatch rules NAME` and --source show them.")


def _list(rules: Iterable[ConfiguredRule]) -> None:
    from crewwatch.reports import terminal

    by_subject: dict[str, list[ConfiguredRule]] = {}
    for configured in rules:
        by_subject.setdefault(CATALOG.subject_of(configured.rule.name), []).append(configured)
    for number, (subject, group) in enumerate(by_subject.items()):
        table = terminal.columns("RULE", "SEVERITY", "MEANING", wrap=["MEANING"])
        table.show_header = False
        for configured in group:
            grade = _grade(configured)
            text = terminal.plain(configured.rule.description)
            if configured.limits:
                limits = " ".join(f"{name}={limit_text(configured, name)}" for name in configured.limits)
                text.append("\n").append(limits, "cyan")
            table.add_row(f"  {configured.rule.name}", terminal.plain(grade, terminal.STYLES.get(grade, "dim")), text)
        if number:
            print()
        terminal.show([terminal.plain(subject, "bold"), table])


def _explain(configured: ConfiguredRule, policy: Policy, root: str, only_source: str | None) -> None:
    rule = configured.rule
    sources = [only_source] if only_source else CATALOG.sources_of(rule.name)
    print(f"{rule.name}: a {rule.kind}, {_grade(configured)}, for {', '.join(sources)}\n{rule.description}")
    for name, limit in rule.limits.items():
        usual = limit_text(configured, name)
        print(f"\n  {name} = {usual}: {limit.meaning}")
        for source in sources:
            headless = limit_text(policy.rules(root, source).all[rule.name], name)
            attended = limit_text(policy.rules(root, source, attended=True).all[rule.name], name)
            if attended != headless:
                print(f"    {source}: {headless}, or {attended} while a person has it open")
            elif headless != usual:
                print(f"    {source}: {headless}")
    print(f"\nTo change it, set enabled, severity or a limit under [rules.{rule.name}] in the settings.")


def _explain_notice(configured: ConfiguredRule) -> None:
    rule = configured.rule
    print(f"{rule.name}: a {rule.kind}, {_grade(configured)}\n{rule.description}")
    for name, limit in rule.limits.items():
        print(f"\n  {name} = {limit_text(configured, name)}: {limit.meaning}")
    if rule.limits:
        print(f"\nTo change it, set enabled, severity or a limit under [rules.{rule.name}] in a subscriber's settings.")


def _grade(configured: ConfiguredRule) -> str:
    if not configured.enabled:
        return "off"
    return configured.severity or configured.rule.severity


def _as_json(configured: ConfiguredRule) -> dict[str, object]:
    rule = configured.rule
    return {
        "name": rule.name,
        "kind": rule.kind,
        "severity": configured.severity or rule.severity,
        "enabled": configured.enabled,
        "limits": configured.limits,
        "description": rule.description,
        "subject": CATALOG.subject_of(rule.name),
        "sources": CATALOG.sources_of(rule.name),
    }


def limit_text(configured: ConfiguredRule, name: str) -> str:
    value = configured.limits[name]
    kind = configured.rule.limits[name].type
    if kind is LimitType.DURATION:
        return duration(value)
    if kind is LimitType.SIZE:
        return size(value)
    return str(value).removesuffix(".0")
