"""Old, damaged and unfamiliar files, and where they are found."""

import os

import msgspec

from crewwatch import config
from crewwatch.sources.io import files, tail
from crewwatch.sources.registry import sources_for
from tests.support.conversations import PRICES, ClaudeTalk, CodexTalk, PiTalk


def test_bad_lines_are_counted_and_cost_no_other_line(night, start):
    job = start().work()
    text = job.path.read_bytes().replace(b"\n", b"\r\n\r\n")
    job.path.write_bytes(b"\xef\xbb\xbf" + text + b'{"type": "cut off\n\xff\xfe\x00\n[1, 2]\n')
    job.write(type="a-new-kind-of-row")
    job.call("ls")
    night.wait(5)
    assert (msgspec.to_builtins(night.view(job).tokens), night.view(job).skipped_lines) == (job.tokens, 3)
    assert night.told(low=True) == []


def test_a_transcript_that_grows_with_nothing_known_is_a_blind_spot(night, start):
    job = start().work()
    night.wait(40, lambda: job.write(type="a-new-kind-of-row"))
    assert job.path.name in night.first("monitor_blind").message.summary
    job.answer()
    night.wait(5)
    assert night.of("monitor_blind", state="resolved")


def test_a_transcript_that_is_rewritten_is_not_counted_again(night):
    job = CodexTalk(night).work()
    night.wait(5)
    night.stop()
    job.path.write_text(job.path.read_text().replace(": ", ":"))
    night.pass_time(1)
    job.call("ls")
    night.wait(5)
    assert msgspec.to_builtins(night.view(job).tokens) == job.tokens


def test_history_is_not_opened_and_nor_is_anything_but_transcripts_and_state(night, start, monkeypatch):
    opened = set()
    for module in (files, tail):
        monkeypatch.setattr(
            module, "open_regular", lambda path, real=module.open_regular: opened.add(path) or real(path)
        )
    old = start(started=False).work()
    old.fail("login")
    os.utime(old.path, (night.wall - 86400, night.wall - 86400))
    for name in (".credentials.json", "auth.json", "sessions/101.key", "history.jsonl"):
        (old.root / name).parent.mkdir(exist_ok=True)
        (old.root / name).write_text("{}")
    job = start().work()
    night.wait(10)
    # pi's settings may move its sessions.
    state = (f"/{job.process.pid}.json", "/.pi/settings.json", "/.pi/agent/settings.json")
    assert {path for path in opened if not path.endswith(state)} == {str(job.path)}
    assert night.told(low=True) == []


def test_a_link_to_another_file_is_not_followed(night):
    secret = PiTalk(night, started=False).work()
    moved = secret.path.rename(night.folder / "elsewhere.jsonl")
    secret.path.symlink_to(moved)
    os.utime(secret.path, (night.wall, night.wall), follow_symlinks=False)
    night.wait(15)
    assert night.monitor.run_views() == []
    assert "symbolic link" in night.first("monitor_blind").message.summary


def test_with_one_transcript_as_the_root_no_other_is_read(night, kind):
    named = kind(night).work()
    other = kind(night)
    night.configure(PRICES, [named.path])
    night.wait(2)
    other.work()
    night.wait(10)
    assert [view.run for view in night.monitor.run_views()] == [named.run]


def test_any_folder_from_the_home_down_to_the_agents_own_is_a_root(night, kind):
    job = kind(night).work()
    home = night.folder / "dev"
    for root in (folder for folder in (job.root, *job.root.parents) if folder.is_relative_to(home)):
        found = [listed.name for source in sources_for([str(root)]).values() for listed in source.listing()]
        assert found == [job.run], root


def test_only_the_chosen_sources_are_watched(night):
    night.configure(f'sources = ["codex"]\n{PRICES}', [night.folder / "dev"])
    jobs = [kind(night).work() for kind in (PiTalk, ClaudeTalk, CodexTalk)]
    night.wait(10)
    assert [view.run for view in night.monitor.run_views()] == [jobs[2].run]


def test_a_moved_folder_is_found_through_the_agents_environment(night):
    night.settings_file.write_text(PRICES)
    night.monitor.configure(config.load(night.settings_file))
    job = ClaudeTalk(night)
    job.root = night.folder / "work-account"
    (job.proc_folder / "environ").write_text(f"HOME={job.home}\0CLAUDE_CONFIG_DIR={job.root}\0")
    job.work()
    night.wait(8)
    assert (night.view(job).root, night.task(job, "agent").pid) == (str(job.root), job.process.pid)
