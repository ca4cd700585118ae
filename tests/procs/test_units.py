"""Which systemd service a run is in."""

import pytest

from crewwatch.system.services import Service, service_in
from tests.support.conversations import TALKS, watch

MANAGER = "/user.slice/user-1000.slice/user@1000.service"


@pytest.mark.parametrize(
    ("cgroups", "service"),
    [
        ("0::/system.slice/nightly.service\n", Service("nightly.service")),
        ("0::/system.slice/system-job.slice/job@a\\x2db.service/payload\n", Service("job@a\\x2db.service")),
        ("0::/system.slice/_cpu.service\n", Service("cpu.service")),
        (f"0::{MANAGER}/app.slice/nightly.service\n", Service("nightly.service", 1000)),
        ("4:memory:/system.slice\n1:name=systemd:/system.slice/old.service\n0::/\n", Service("old.service")),
        (f"0::{MANAGER}/app.slice/tmux-spawn-1.scope\n", None),
        (f"0::{MANAGER}\n", None),
        (f"0::{MANAGER}/any <words>.service\n", None),
        ("0::/user.slice/user-1000.slice/session-3.scope\n", None),
        ("0::/system.slice/docker-3f2a.scope/system.slice/inner.service\n", None),
        ("0::/../outside.service\n", None),
        ("", None),
    ],
)
def test_the_service_of_a_cgroup(cgroups, service):
    assert service_in(cgroups) == service


@pytest.mark.parametrize("kind", TALKS)
def test_a_run_and_its_alerts_name_their_unit(night, kind):
    watch(night, kinds=[kind])
    job = kind(night)
    (job.proc_folder / "cgroup").write_text("0::/system.slice/nightly.service\n")
    job.work()
    night.wait(3)
    assert night.view(job).unit == "nightly.service"
    job.fail("login")
    job.exit(1)
    night.wait(3)
    assert night.first("provider_refused").message.context["unit"] == "nightly.service"
