"""What crewwatch assumes of its dependencies. CI also runs this on the lowest versions that it declares."""

import ast
import os
import re
import sys
import tomllib
from importlib import metadata

from crewwatch.system.inotify import Inotify
from tests.support.programs import REPOSITORY, until


def _normal(name):
    return re.sub(r"[-_.]+", "-", name).lower()


def test_every_package_that_is_imported_is_declared():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    for_users = [lines for extra, lines in project["optional-dependencies"].items() if extra not in {"test", "lint"}]
    requirements = [line for lines in (project["dependencies"], *for_users) for line in lines]
    assert [line for line in requirements if ">=" not in line] == [], "give each a lowest version"
    declared = {_normal(re.match(r"[\w.-]+", line)[0]) for line in requirements}

    imported = set()
    for path in (REPOSITORY / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    providers = metadata.packages_distributions()
    third_party = imported - sys.stdlib_module_names - {"crewwatch", "_typeshed"}
    assert [name for name in third_party if declared.isdisjoint(map(_normal, providers.get(name, ())))] == []


def test_the_private_inotify_binding_of_watchdog_still_works(tmp_path):
    """If it did not, the sweep would hide that, and alerts would only come later."""
    changed = []
    inotify = Inotify()
    inotify.watch(str(tmp_path), lambda name: changed.append(name) or True)
    (tmp_path / "seen").touch()
    until(inotify.drain)
    inotify.unwatch(str(tmp_path))
    with open(f"/proc/{os.getpid()}/fdinfo/{inotify.handle}") as kernel_view:
        assert "inotify wd" not in kernel_view.read()
    inotify.close()
    assert changed == ["seen"]
