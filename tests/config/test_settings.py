import re

import pytest

from crewwatch import config
from crewwatch.config.model import Settings
from crewwatch.system.folders import state_dir
from tests.support.programs import REPOSITORY

CLEAN = '[watch]\nroots = ["/srv/café"]\n\n[rules.stalled]\nmodel = "1m30s"\n[rules.rss_high]\nlimit = "2GiB"\n'


def loaded(folder, text, encoding="utf-8", flags=None):
    (folder / "settings.toml").write_bytes(text.encode(encoding))
    return config.load(folder / "settings.toml", flags)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[mqqt]", "unknown key mqqt. Did you mean mqtt?"),
        ("[watch]\nroot = []", "unknown key watch.root. Did you mean watch.roots?"),
        ("[rules.staled]", "Did you mean rules.stalled?"),
        ("[rules.stalled]\nmodle = '1m'", "Did you mean rules.stalled.model?"),
        ("[rules.stalled]\nmodel = 'soon'", "'soon' for rules.stalled.model: write a duration"),
        ("[rules.rss_high]\nlimit = -1", "rules.rss_high.limit: write a size"),
        ("[rules.spend]\ncost = nan", "rules.spend.cost: write a number"),
        ("[rules.stalled]\nmodel = 2m", "line 2"),
        ("[notify]\n[mqtt]\n[notify]", "already has that section"),
        ("[mqtt]\nprefix = 'a'\nprefix = 'b'", "already set above"),
        ("[sampler]\ninterval = 0", "sampler.interval: write at least"),
        ("[mqtt]\nurl = 'http://me:hunter2@broker'", 'mqtt.url: write a URL such as "mqtt://'),
        ("[mqtt]\nprefix = 'a/#'", "mqtt.prefix"),
        ("[metrics]\nlisten = '9464'", "metrics.listen: write an address and a port"),
        ("[alertmanager]\nurl = 'localhost:9093'", "alertmanager.url: write a URL"),
        ("[roots.'/srv'.rules.stalled]\nenabled = 'maybe'", 'roots."/srv".rules.stalled.enabled: write true or false'),
        ("watch = 5", "watch must be a section"),
    ],
)
def test_bad_settings_name_the_file_the_key_and_the_fix(cli, tmp_path, text, words):
    (path := tmp_path / "bad.toml").write_text(text)
    error = cli("rules", "--config", path, expect=2).err
    assert str(path) in error
    assert words in error
    assert "hunter2" not in error


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[rules.staled]", "Did you mean"),
        ("[mqtt]\nurl = 'mqtts://127.0.0.1:1'\nca_file = 'absent.pem'", "mqtt.ca_file: cannot use"),
        ("[mqtt]\nurl = 'mqtt://127.0.0.1:1'\npassword_file = 'absent'", "mqtt.password_file: cannot read"),
        ("[notify]\nurls = ['nonsense://hunter2@x']", "Apprise does not accept URL number 1"),
        ("[alert_file]\npath = 'absent/alerts.jsonl'", "alert_file.path: cannot write"),
    ],
)
def test_the_daemon_exits_2_at_start(daemons, text, words):
    done = daemons(text).command("watch", expect=2)
    assert words in done.stderr
    assert "hunter2" not in done.stderr + done.stdout


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", " \t\n\n")])
def test_a_file_as_editors_save_it(tmp_path, encoding, newline):
    assert loaded(tmp_path, CLEAN.replace("\n", newline), encoding) == loaded(tmp_path, CLEAN)
    assert loaded(tmp_path, CLEAN).rules == {"stalled": {"model": 90}, "rss_high": {"limit": 2**31}}


def test_flags_beat_variables_which_beat_the_file(tmp_path, monkeypatch):
    text = "[mqtt]\nurl = 'mqtt://file'"
    assert loaded(tmp_path, text).mqtt.url.host == "file"
    monkeypatch.setenv("CREWWATCH_MQTT_URL", "mqtts://variable")
    assert loaded(tmp_path, text).mqtt.url[:3] == ("variable", 8883, True)
    flags = {"mqtt.url": config.loader.Flag("--mqtt", "mqtt://flag")}
    assert loaded(tmp_path, text, flags=flags).mqtt.url.host == "flag"


def test_where_settings_and_state_live(tmp_path, monkeypatch, home):
    assert config.config_path() == home / ".config/crewwatch/config.toml"
    assert state_dir() == home / ".local/state/crewwatch"
    monkeypatch.setenv("STATE_DIRECTORY", "/var/lib/a:/var/lib/b")
    assert str(state_dir()) == "/var/lib/a"
    assert loaded(tmp_path, "[watch]\nroots = ['~/a', 'b']").watch.roots == (f"{home}/a", f"{tmp_path}/b")


def test_the_starter_file_sets_nothing_and_loads_with_every_line_enabled(tmp_path):
    text = (REPOSITORY / "config/config.toml").read_text()
    assert loaded(tmp_path, text) == Settings()
    assert loaded(tmp_path, re.sub(r"(?m)^#(?=\S)", "", text)).mqtt.url.tls


def test_a_roots_limit_for_a_rule_about_the_whole_host_is_not_shown_as_in_force(cli, tmp_path):
    path = tmp_path / "settings.toml"
    path.write_text(f'[rules.spend_rate]\nper_hour = 7\n[roots."{tmp_path}".rules.spend_rate]\nper_hour = 1\n')
    result = cli("rules", "--config", path, "--root", tmp_path, "--json")
    (rule,) = (rule for rule in result.json if rule["name"] == "spend_rate")
    assert rule["limits"]["per_hour"] == 7
    assert "rules.spend_rate has no effect" in result.err
    assert "Move it to [rules.spend_rate]" in result.err
