"""Conversations in the commands that read files."""

import csv

from tests.support.conversations import SECRET, TALKS, CodexTalk, PiTalk


def test_a_report_on_a_transcript_marks_its_cost_as_an_estimate_and_holds_none_of_its_words(night, command):
    job = CodexTalk(night, started=False).work()
    job.fail("login")
    command("report", job.path, "--out", "out")
    pages = {path.suffix: path.read_text() for path in (night.folder / "out").iterdir()}
    assert "(estimated)" in pages[".md"]
    assert "its login or key was refused" in pages[".md"]
    assert "Outcome: failed (login)" in pages[".html"]
    assert not [suffix for suffix, text in pages.items() if SECRET in text]


def test_show_gives_the_outcome_the_last_answer_and_the_files_that_were_changed(night, command):
    job = PiTalk(night, started=False).work()
    for name, failed in (("notes.md", False), ("locked.md", True)):
        arguments = {"path": str(job.folder / name), "content": "x"}
        job.reply("toolUse", [{"type": "toolCall", "id": name, "name": "write", "arguments": arguments}])
        job.message("toolResult", toolCallId=name, content=[], isError=failed)
    job.answer("Next, I will run the tests.")
    shown = command("show", job.path, "--json").json
    assert (shown["run"]["outcome"], shown["run"]["reason"]) == ("unfinished", "stopped_early")
    assert (shown["answer"], shown["changed_files"]) == ("Next, I will run the tests.", ["notes.md"])
    assert f"unfinished (stopped_early): {shown['outcome_evidence']}" in command("show", job.path).out


def test_a_digest_of_a_home_covers_all_three_agents(night, command):
    jobs = [kind(night, started=False).work() for kind in TALKS]
    for job in jobs:
        job.fail("overloaded")
    command("digest", jobs[0].home, "--out", "out")
    with (night.folder / "out/index.csv").open() as file:
        rows = {row["run"]: (row["markers"], row["output_tokens"]) for row in csv.DictReader(file)}
    assert rows == {job.run: ("task_failed", "80") for job in jobs}
    assert "Overloaded" in (night.folder / "out/errors.md").read_text()


def test_doctor_names_the_agent_what_it_cannot_show_and_a_model_with_no_price(night, command):
    job = CodexTalk(night, started=False)
    job.model = "acme-unheard-of"
    job.work()
    printed = command("doctor").out
    assert "Codex has 1 conversation here. It does not show its cost" in printed
    assert '[prices."acme-unheard-of"]' in printed
    assert "Claude Code" not in printed
