"""Escalation, resolving, tuning, silences and restarts."""


def history(night, rule):
    return [(heard.message.state, heard.message.severity, heard.message.revision) for heard in night.of(rule)]


def test_a_condition_escalates_and_resolves_under_one_id_and_comes_back_under_another(night):
    run = night.run()
    run.begin("build")
    night.skim(400)
    run.work("build")
    night.wait(1)
    assert history(night, "stalled") == [("firing", "medium", 1), ("firing", "high", 2), ("resolved", "high", 3)]
    night.skim(200)
    ids = [heard.message.id for heard in night.of("stalled")]
    assert ids[0] == ids[1] == ids[2] != ids[3]


def test_one_outage_is_one_page(night):
    runs = [night.run() for _ in range(3)]
    for run in runs:
        run.begin("build")
        run.api_error("build", 9)
    night.wait(2)
    assert [severity for severity, _, _ in night.told()] == ["high", "medium", "medium"]


def test_a_rule_without_its_inputs_leaves_its_alert_as_it_was(night):
    run = night.run()
    run.begin("build")
    night.skim(200)
    night.stop()
    night.wait(15)
    assert history(night, "stalled") == [("firing", "medium", 1)]
    assert [alert.rule for alert in night.monitor.firing()] == ["stalled"]


def test_a_failure_in_each_life_is_news_each_time(night):
    run = night.run()
    for _ in range(2):
        run.begin("build")
        run.crash("build")
        run.end_failed()
        night.wait(30)
        run.resume("build")
    assert len({heard.message.id for heard in night.of("task_failed")}) == len(night.told()) == 2


def test_rules_are_tuned_for_the_host_and_for_one_root(night, command):
    other = night.folder / "other/.crew"
    off = night.folder / "off/.crew"
    night.configure(
        f"""
        [rules.stalled]
        model = "20s"
        [roots."{other.parent}".rules.stalled]
        model = "30s"
        severity = "high"
        [roots."{night.folder}/of*".rules.stalled]
        enabled = false
        """,
        [other, off],
    )
    for run in [night.run(root) for root in (night.root, other, off)]:
        run.begin("build")
    began = night.second
    night.wait(35)
    heard = [(second - began, message.root, message.severity) for second, message in night.heard]
    assert heard == [(21, str(night.root), "medium"), (31, str(other), "high")]

    listed = {rule["name"]: rule for rule in command("rules", "--root", other, "--json").json}
    assert (listed["stalled"]["severity"], listed["stalled"]["limits"]["model"]) == ("high", 30)
    assert "model=20s" in command("rules").out


def test_disabling_a_rule_resolves_its_alerts(night):
    night.run().begin("build")
    night.skim(200)
    night.configure("[rules.stalled]\nenabled = false")
    night.wait(1)
    assert history(night, "stalled")[-1][0] == "resolved"


def test_a_silence_survives_a_restart_and_expires(night, command):
    run = night.run()
    run.begin("build")
    run.begin("docs")
    silence = command("silence", "--rule", "stalled", "--task", "build", "--run", run.name[:9], "--for", "5m", "--json")
    night.skim(100)
    night.stop()
    night.skim(150)
    assert night.told() == [("medium", "stalled", "docs")]
    assert night.muted() == {("stalled", f"silence:{silence.json['id']}")}
    assert command("silence", "--list", "--json").json == [silence.json]
    night.skim(100)
    assert ("medium", "stalled", "build") in night.told()


def test_a_silence_is_removed(night, command):
    name = command("silence", "--for", "1h", "--json").json["id"]
    night.run().begin("build")
    night.skim(200)
    assert night.told() == []
    command("silence", "--remove", name)
    night.wait(1)
    assert night.told() == [("medium", "stalled", "build")]
    assert "No silence has the id" in command("silence", "--remove", name, expect=2).err
    assert "Did you mean stalled?" in command("silence", "--rule", "staled", "--for", "1h", expect=2).err


def test_what_failed_while_it_was_down_is_late_and_what_it_told_is_not_told_again(night):
    before = night.run()
    before.complete_after_sigkill("build")
    night.wait(3)
    night.stop()
    night.pass_time(60)
    meanwhile = night.run(watched=False)
    meanwhile.fail("build")
    meanwhile.end_failed()
    night.pass_time(3600)
    night.wait(10)
    loud = [(message.rule, message.late) for _, message in night.heard if message.severity == "high"]
    assert loud == [("worker_died", False), ("task_failed", True)]


def test_pids_of_an_earlier_boot_are_nobodys(night):
    run = night.run()
    worker = run.begin("build")
    night.wait(6)
    night.stop()
    night.proc.reboot("second")
    night.pass_time(100)
    night.proc.spawn("database", pid=worker.pid, rss=9e9)
    night.wait(30)
    assert night.told() == [("high", "leader_died", None)]


def test_alerts_and_status_read_the_store(night, command):
    run = night.run()
    run.begin("build")
    run.complete_after_sigkill("docs")
    run.set_task("docs", resultArtifact={"sizeBytes": 0})
    night.skim(200)
    night.stop()
    assert [alert["rule"] for alert in command("alerts", "--json").json] == ["worker_died", "stalled"]
    assert "(muted by worker_died)" in command("alerts", "--all").out
    status = command("status", "--json").json
    assert not status["daemon"]["running"]
    assert status["runs"][0]["tasks"][0]["tokens"]["input"] == 1000
    assert "NOT RUNNING" in command("status").out
