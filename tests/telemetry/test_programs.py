"""`on_alert` and `notify`, with small scripts in place of the programs."""

import json
import os
import sys

import pytest

from loopstop.config import ConfigError, ConfigSource, Options, load
from loopstop.guard.records import Alert, AlertKind
from loopstop.telemetry import programs
from tests.provider import stubborn

ODD = '$(touch x) " & <a href="x">\\074\n'
ALERT = Alert(kind=AlertKind.STOP, finding=ODD, key="ab" * 32, key_name="", session="s", run=7, agent="Codex")


async def tell(alerts=1, **settings):
    told = programs.AlertPrograms(ConfigSource(Options(overrides=settings)))
    for _ in range(alerts):
        told.send(ALERT)
    await told.close()


def shell(script, *arguments):
    return ["/bin/sh", "-c", script, *map(str, arguments)]


def problems(logged):
    events = map(json.loads, logged.getvalue().splitlines())
    return [event.get("problem", event["event"]) for event in events if "setting" in event]


async def test_a_stop_reaches_the_program_and_no_key_does(provider, start_proxy, make_agent, tmp_path, monkeypatch):
    monkeypatch.setenv("ANY_NAME", "sk-secret")
    provider.script = stubborn()
    proxy = await start_proxy(on_alert=shell('cat > "$0/alert"; env > "$0/env"', tmp_path))
    await make_agent(proxy, headers={"originator": "codex"}).run()
    await proxy.stop()

    alert = json.loads((tmp_path / "alert").read_text())
    assert (alert["kind"], alert["name"], alert["run"]) == ("stop", "Codex", str(proxy.records[0].run))
    assert "sk-" not in (tmp_path / "env").read_text()


@pytest.mark.parametrize("written", [["tell"], ["./tell"], "/opt/tell --flag", ["/opt/tell", 1]])
def test_the_program_needs_a_list_with_a_full_path(written):
    with pytest.raises(ConfigError, match="on_alert: expected a list"):
        load(Options(overrides={"on_alert": written}))


async def test_a_reload_does_not_change_the_program(tmp_path):
    file = tmp_path / "loopstop.toml"
    file.write_text("notify = false")
    source = ConfigSource(Options(config=file))
    file.write_text('notify = true\non_alert = ["/opt/tell"]')
    await source.reload()
    assert (source.current.notify, source.current.on_alert) == (True, ())


async def test_a_missing_or_failing_program_is_logged(logged):
    await tell(on_alert=["/nowhere/tell"])
    await tell(on_alert=shell("exit 3"))
    missing, failing = problems(logged)
    assert missing.startswith("it cannot be run") and failing == "its exit status was 3"


@pytest.mark.parametrize("limit", ["TIMEOUT", "DRAIN"])
async def test_a_slow_program_is_killed_and_reaped(limit, tmp_path, monkeypatch, logged):
    monkeypatch.setattr(programs, limit, 0.5)
    await tell(on_alert=shell('echo $$ > "$0"; sleep 60', tmp_path / "pid"))
    assert "it took too long, and was killed" in problems(logged)
    with pytest.raises(ProcessLookupError):  # a zombie would still take a signal
        os.kill(int((tmp_path / "pid").read_text()), 0)


async def test_a_storm_of_alerts_is_bounded(tmp_path, monkeypatch, logged):
    monkeypatch.setattr(programs, "MAX_WAITING", 3)
    await tell(20, on_alert=shell('sleep 0.3; cat >> "$0"', tmp_path / "alerts"))
    assert [json.loads(line)["finding"] for line in (tmp_path / "alerts").read_text().splitlines()] == [ODD] * 3
    assert len(problems(logged)) == 17


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has osascript instead")
async def test_the_desktop_gets_a_few_alerts_as_plain_text(tmp_path, monkeypatch):
    notifier = tmp_path / "notify-send"
    notifier.write_text('#!/bin/sh\nprintf "%s\\n" "$3|$4" >> "$0.out"')
    notifier.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    await tell(20, notify=True)
    shown = r'Loopstop stopped a run|Codex: $(touch x) " &amp; &lt;a href="x"&gt;\\074\\n'
    assert (tmp_path / "notify-send.out").read_text().splitlines() == [shown] * programs.NOTIFICATIONS_A_MINUTE


def test_on_macos_the_text_is_no_part_of_the_script():
    *script, title, body = programs.notifier_command("Title", ODD, "darwin")
    assert (title, body) == ("Title", ODD)
    assert "touch" not in " ".join(script)
