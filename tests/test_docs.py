"""The manual is true of the code."""

import argparse
import importlib
import json
import re

import msgspec
import pytest
from msgspec.structs import fields

from crewwatch import config
from crewwatch.cli import COMMANDS
from crewwatch.config.model import Section
from crewwatch.core.alerting.messages import Message
from scripts.generate_docs import pages
from tests.support.programs import REPOSITORY

PAGES = {path: path.read_text() for path in (REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md")))}


def blocks(language):
    return [block for text in PAGES.values() for block in re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)]


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"(?m)^#+ (.*)", page.lower())
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_generated_pages_are_current():
    assert [path.name for path, text in pages().items() if path.read_text() != text] == [], "run `make docs`"


@pytest.mark.parametrize("example", blocks("toml"), ids=lambda block: block.split()[0])
def test_example_settings_load(tmp_path, example):
    (tmp_path / "example.toml").write_text(example)
    assert config.load(tmp_path / "example.toml") != config.Settings()


def test_example_commands_parse(cli):
    examples = re.findall(r"(?m)^crewwatch ([^#\n]+)", "".join(blocks("sh")))
    assert len(examples) > 10
    for example in examples:
        words = re.findall(r'"[^"]*"|\S+', example)
        assert "unrecognized arguments: --nonsense\n" in cli(*words, "--nonsense", expect=2).err


def test_the_example_message_has_every_field():
    (example,) = blocks("json")
    assert msgspec.to_builtins(msgspec.json.decode(example, type=Message)) == json.loads(example)


def test_every_setting_and_command_is_documented():
    sections = (section for section in fields(config.Settings) if section.type in Section.__subclasses__())
    keys = [f"`{section.name}.{key.name}`" for section in sections for key in fields(section.type)]
    assert [key for key in keys if key not in PAGES[REPOSITORY / "docs/settings.md"]] == []
    assert [name for name in COMMANDS if f"`{name}" not in PAGES[REPOSITORY / "docs/commands.md"]] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_in_its_commands_row(name):
    parser = argparse.ArgumentParser(add_help=False)
    importlib.import_module(f"crewwatch.cli.{name}").configure(parser)
    flags = set(re.findall(r"--[a-z-]+", parser.format_usage()))
    # The page explains these two once, for all commands.
    flags.discard("--json")
    if "--fleet" in flags:
        flags.remove("--mqtt")
    (row,) = re.findall(rf"(?m)^\| `{name}\b.*", PAGES[REPOSITORY / "docs/commands.md"])
    assert flags - set(re.findall(r"--[a-z-]+", row)) == set()


def test_links_lead_somewhere():
    for path, text in PAGES.items():
        for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
            target = (path.parent / name).resolve() if name else path
            assert target.exists(), (path.name, name)
            assert not anchor or anchor in anchors(PAGES[target]), (path.name, anchor)
