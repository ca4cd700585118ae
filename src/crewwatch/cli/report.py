"""`crewwatch report`."""

import argparse
import os

from crewwatch.cli.common import add_json, add_roots, print_json, settings_of, state_of, warn
from crewwatch.core.errors import UsageError
from crewwatch.core.text import flat
from crewwatch.queries.report import ReportRequest, gather
from crewwatch.reports import run_report, sections
from crewwatch.reports.safe import OutputFolder
from crewwatch.store.reading import stored_if_readable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="RUN", help="a run's id, a unique prefix of it, its path, or `latest`")
    add_roots(parser, "--crew-root")
    parser.add_argument(
        "--out",
        metavar="DIR",
        type=os.path.expanduser,
        default="crewwatch-report",
        help="the folder to write to (default: %(default)s)",
    )
    parser.add_argument("--resources", metavar="FILE", help="samples from the framework's own sampler")
    parser.add_argument("--events", action="store_true", help="also write every event as CSV")
    parser.add_argument("--agents", action="store_true", help="also write a page for each task")
    parser.add_argument("--prompt", action="store_true", help="use a conversation's first prompt as its goal")
    parser.add_argument(
        "--profile",
        choices=["default", "upstream"],
        default="default",
        help="upstream uses the limits of the framework's own analyzer",
    )
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    settings = settings_of(args)
    if args.resources and not os.path.isfile(args.resources):
        raise UsageError(f"--resources: there is no file {args.resources}.")
    request = ReportRequest(
        name=args.name,
        roots_are_given=bool(args.root),
        keep_events=args.events,
        quotes_prompt=args.prompt,
        resources=args.resources,
        profile=args.profile,
    )
    with stored_if_readable(state_of(args), warn) as store:
        inputs = gather(request, settings, store, warn)
    report, names = run_report.write(OutputFolder(args.out), inputs, events=args.events, agents=args.agents)
    if args.json:
        print_json(report)
        return
    figures = ", ".join(f"{name.lower()} {value}" for name, value in sections.headline(report).items())
    verdict = report["verdict"]
    lines = [f"{report['runId']} in {inputs.run.key.root}", f"{verdict['text']}."]
    lines += [f"{item['severity'].upper()} {item['rule']}: {item['message']}" for item in verdict["problems"]]
    lines += [figures.capitalize(), sections.provenance(report)]
    lines += [f"Wrote {os.path.join(args.out, name)}" for name in names]
    print("\n".join(flat(line, 2000) for line in lines))
