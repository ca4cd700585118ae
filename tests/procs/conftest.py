import subprocess

import pytest

from crewwatch.procs.stat import read_stat
from crewwatch.procs.view import ProcessView
from tests.support.namespaces import children_of, own_pids


def view_of(pid):
    return ProcessView("/proc", pid, read_stat("/proc", pid))


@pytest.fixture
def container():
    """Runs a script as pid 1 of new pid and mount namespaces. Returns views of that shell and of its one child."""
    processes = []

    def start(script, *more, **options):
        wrapper = own_pids(script, *more)
        command = ["sh", "-c", "sh -c 'echo; exec sleep 600' & wait"]
        processes.append(subprocess.Popen([*wrapper, *command], stdout=subprocess.PIPE, **options))
        processes[-1].stdout.readline()
        (first,) = children_of(processes[-1].pid)
        return view_of(first), view_of(children_of(first)[-1])

    yield start
    for process in processes:
        process.kill()
        process.communicate()
