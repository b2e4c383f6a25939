"""What setup does to the user's files. No service is started here."""

import json
import os
import plistlib
import shlex
import shutil
import subprocess
import tomllib

import pytest
from click.testing import CliRunner

from loopstop.cli import main
from loopstop.cli.run.environment import redirect
from loopstop.cli.setup import edits, plan, service, steps
from loopstop.config import Options, load
from loopstop.config.upstreams import agent_upstream_name

CLAUDE, CODEX, CONFIG = ".claude/settings.json", ".codex/config.toml", ".config/loopstop/loopstop.toml"
ORIGIN, GATEWAY = "http://127.0.0.1:8787", "https://gateway.example/llm"
OWN_HOOK = {"hooks": [{"type": "command", "command": "date"}]}


@pytest.fixture
def taken():
    """The ports that other programs hold."""
    return set()


@pytest.fixture
def setup(home, taken, monkeypatch):
    serving = set()
    monkeypatch.setattr(steps, "ENVIRONMENT", os.environ)
    monkeypatch.setattr(plan, "_is_free", lambda port: port not in taken | serving)
    for module in (plan, service):
        monkeypatch.setattr(module, "is_serving", lambda port: port in serving - taken)
    monkeypatch.setattr(service, "wait_until_serving", lambda port: not serving.add(port))
    monkeypatch.setattr(service.Supervisor, "restart", lambda *_: None)
    for folder in (".claude", ".codex"):
        (home.path / folder).mkdir()

    def setup(*options, status=0, typed=None):
        result = CliRunner().invoke(main, ["setup", *options], input=typed, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return setup


def read(home, name):
    return (json if name.endswith(".json") else tomllib).loads((home.path / name).read_text("utf-8-sig"))


def upstream_of(home, base_url):
    return load(Options(config=home.path / CONFIG)).upstreams[base_url.removeprefix(f"{ORIGIN}/")].url


def test_with_no_files_it_pins_no_default_and_leaves_nothing(home, setup):
    before = home.contents()
    assert "Remote Control" in setup("--yes")
    assert read(home, CONFIG) == {"folders": True, "notify": True}
    assert read(home, CODEX) == {"openai_base_url": f"{ORIGIN}/v1"}
    claude = read(home, CLAUDE)
    assert (claude["env"]["ANTHROPIC_BASE_URL"], claude["env"]["ENABLE_TOOL_SEARCH"]) == (ORIGIN, "true")
    assert shlex.split(claude["statusLine"]["command"]) == [str(service.launcher()), "status", "--line"]
    after = home.contents()
    assert "nothing to change" in setup()
    assert home.contents() == after
    setup("--undo")
    assert home.contents() == before
    assert "nothing to undo" in setup("--undo")


@pytest.mark.parametrize(("typed", "excerpts"), [("y\n", None), ("e\n", True)])
def test_its_one_question_offers_excerpts(home, setup, typed, excerpts):
    assert setup(typed=typed).count("Go ahead?") == 1
    assert read(home, CONFIG).get("excerpts") is excerpts


@pytest.mark.parametrize("typed", ["\n", "n\n", ""])
def test_nothing_changes_without_a_yes(home, setup, typed):
    before = home.contents()
    setup(typed=typed, status=1)
    assert home.contents() == before


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (CLAUDE, '{"model":"opus","n":1.50}'),
        (CLAUDE, '\ufeff{\r\n\t"env": {"A": "é\\u00e9,}"},\r\n\t"model": "opus"\r\n}\r\n'),
        (CLAUDE, '{\n    "model": "opus",\n    "env": {},\n    "hooks": {"SessionStart": [ {"hooks": []} ]}\n}\n'),
        (CLAUDE, f'{{ "env" : {{ "ANTHROPIC_BASE_URL" : "{GATEWAY}" }} , "model": "opus" }}'),
        (CODEX, '\ufeff# Mine.\r\nmodel   = "opus" # why\r\n\r\n[tui]\r\na = [ 1,2 ]\r\n'),
        (CODEX, f'model = "opus"\nopenai_base_url = "{GATEWAY}"  # at work'),
        (CODEX, f'openai_base_url = "{GATEWAY}"\nmodel = "opus"\nanalytics = {{\n  enabled = false,\n}}\n'),
        (CODEX, f'model_provider = "w"\nmodel = "opus"\nmodel_providers.w = {{ base_url = "{GATEWAY}" }}\n'),
    ],
)
@pytest.mark.parametrize("is_edited", [False, True])
def test_the_rest_of_a_file_stays_as_it_was_written(home, setup, name, text, is_edited):
    file = home.write(name, text)
    setup("--yes")
    changed = file.read_bytes().decode()
    characters = iter(changed)
    assert ORIGIN in changed and all(each in characters for each in text.replace(GATEWAY, ""))
    assert "\r" not in text or changed.count("\n") == changed.count("\r\n")
    if is_edited:
        home.write(name, changed.replace("opus", "haiku"))
    setup("--undo")
    assert file.read_bytes().decode() == (text.replace("opus", "haiku") if is_edited else text)


def test_a_comment_stays_with_its_table(home, setup):
    file = home.write(CODEX, "# My settings.\n\n# The screen.\n[tui]\n")
    setup("--yes")
    assert file.read_text() == f'# My settings.\n\nopenai_base_url = "{ORIGIN}/v1"\n# The screen.\n[tui]\n'


def test_undo_keeps_what_the_user_has_added_and_changed(home, setup):
    setup("--yes")
    claude = read(home, CLAUDE)
    claude["env"]["MINE"] = "1"
    claude["hooks"]["SessionStart"].insert(0, OWN_HOOK)
    claude["statusLine"]["command"] = "mine"
    home.write(CLAUDE, json.dumps(claude))
    home.write(CODEX, f'openai_base_url = "{GATEWAY}"')
    home.write(CONFIG, (home.path / CONFIG).read_text() + "[policy.run]\ndollars = 5\n")
    setup("--yes")
    assert upstream_of(home, read(home, CODEX)["openai_base_url"]) == GATEWAY
    setup("--undo")
    own = {"env": {"MINE": "1"}, "hooks": {"SessionStart": [OWN_HOOK]}, "statusLine": claude["statusLine"]}
    assert read(home, CLAUDE) == own
    assert read(home, CODEX) == {"openai_base_url": GATEWAY}
    assert read(home, CONFIG) == {"policy": {"run": {"dollars": 5}}}


def test_the_users_status_line_hooks_and_variables_stay(home, setup):
    own = {"statusLine": {"command": "mine"}, "hooks": {"SessionStart": [OWN_HOOK]}, "env": {"ENABLE_TOOL_SEARCH": "0"}}
    home.write(CLAUDE, json.dumps(own))
    setup("--yes")
    claude = read(home, CLAUDE)
    assert (claude["statusLine"], claude["env"]["ENABLE_TOOL_SEARCH"]) == (own["statusLine"], "0")
    assert [hook == OWN_HOOK for hook in claude["hooks"]["SessionStart"]] == [True, False]


def test_links_modes_and_the_agents_own_folders_are_respected(home, setup, monkeypatch):
    target = home.write("dotfiles/claude", "{}")
    target.chmod(0o664)
    (home.path / "work").mkdir()
    (link := home.path / "work/settings.json").symlink_to(target)
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(link.parent))
    monkeypatch.setenv("CODEX_HOME", str(link.parent))
    before = home.contents()
    setup("--yes")
    assert link.is_symlink() and ORIGIN in target.read_text() and target.stat().st_mode & 0o777 == 0o664
    assert "openai_base_url" in read(home, "work/config.toml")
    monkeypatch.delenv("CLAUDE_CONFIG_DIR")
    setup("--undo")
    assert home.contents() == before


@pytest.mark.parametrize("source", ["the environment", CLAUDE, ".claude.json"])
def test_each_agents_base_url_becomes_its_own_upstream_and_nobody_elses(home, setup, monkeypatch, source):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", GATEWAY if source == "the environment" else "https://overridden.example")
    if source != "the environment":
        home.write(source, json.dumps({"env": {"ANTHROPIC_BASE_URL": GATEWAY}}))
    home.write(CODEX, 'model_provider = "work"\n[model_providers.work]\nbase_url = "https://other.example/v1"\n')
    setup("--yes")
    [url] = read(home, CLAUDE)["env"].values()
    assert upstream_of(home, url) == GATEWAY
    assert upstream_of(home, read(home, CODEX)["model_providers"]["work"]["base_url"]) == "https://other.example/v1"
    config = load(Options(config=home.path / CONFIG))
    assert config.upstream.assumed and config.anthropic_upstream.assumed
    for exported in (url, ""):  # in Claude Code's own shell, and in one that lacks the variable
        monkeypatch.setenv("ANTHROPIC_BASE_URL", exported)
        assert "nothing to change" in setup("--yes")


@pytest.mark.parametrize(
    ("name", "text", "variables", "reason"),
    [
        (CLAUDE, "// Claude Code rejects comments too.\n{}", {}, "cannot be parsed"),
        (CLAUDE, '{"hooks": {"SessionStart": 1}}', {}, "hooks.SessionStart cannot be set"),
        (CLAUDE, '{"env": []}', {}, "unexpected type"),
        (CLAUDE, '{"env": {"CLAUDE_CODE_USE_BEDROCK": 1}}', {}, "Bedrock"),
        (CLAUDE, "{}", {"CLAUDE_CODE_USE_VERTEX": "true"}, "Vertex"),
        (CLAUDE, "{}", {"CLAUDE_CODE_CLIENT_CERT": "me.pem"}, "certificate"),
        (CLAUDE, "{}", {"ANTHROPIC_BASE_URL": "https://ann:secret@gateway.example"}, "cannot be an upstream"),
        (CLAUDE, "{}", {"ANTHROPIC_BASE_URL": ORIGIN}, "a Loopstop that you start yourself"),
        (CLAUDE, "{}", {"HTTPS_PROXY": "http://proxy.example"}, "NO_PROXY"),
        (CLAUDE, '{"env": {"HTTPS_PROXY": "http://proxy.example"}}', {}, "would lack"),
        (CODEX, "model = ", {}, "cannot be parsed"),
        (CODEX, 'model_provider = "ollama"', {}, "no base_url"),
        (CODEX, "", {"OPENAI_BASE_URL": GATEWAY}, "older versions"),
    ],
)
def test_an_agent_that_would_break_is_left_alone(home, setup, monkeypatch, name, text, variables, reason):
    file = home.write(name, text)
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    output = setup("--yes")
    assert reason in output.partition("left alone")[2] and "secret" not in output
    assert file.read_text() == text


def test_a_file_in_another_encoding_is_named_and_left_alone(home, setup):
    (home.path / CLAUDE).write_text("{}", "utf-16")
    assert "settings.json is not saved as UTF-8" in setup("--yes")
    assert (home.path / CLAUDE).read_text("utf-16") == "{}"


def test_run_again_in_claude_codes_own_shell_it_changes_nothing(home, setup, monkeypatch):
    setup("--yes")
    for name, value in read(home, CLAUDE)["env"].items():
        monkeypatch.setenv(name, value)
    assert "nothing to change" in setup("--yes")


def test_a_key_in_a_gateways_url_goes_only_into_a_private_file(home, setup):
    (config := home.write(CONFIG, "")).chmod(0o644)
    home.write(CODEX, f'openai_base_url = "{GATEWAY}?token=secret"')
    setup("--yes")
    assert "secret" in config.read_text() and config.stat().st_mode & 0o777 == 0o600


def test_a_gateway_that_the_user_has_removed_does_not_come_back(home, setup):
    home.write(CLAUDE, json.dumps({"env": {"ANTHROPIC_BASE_URL": GATEWAY}}))
    setup("--yes")
    home.write(CLAUDE, json.dumps(read(home, CLAUDE) | {"env": {}}))
    for _ in range(2):
        setup("--yes")
        assert read(home, CLAUDE)["env"]["ANTHROPIC_BASE_URL"] == ORIGIN
    setup("--undo")
    assert "ANTHROPIC_BASE_URL" not in (home.path / CLAUDE).read_text()


@pytest.mark.parametrize("is_in_file", [False, True])
def test_under_run_another_gateway_in_the_shell_counts_as_it_did_before_setup(home, setup, monkeypatch, is_in_file):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", GATEWAY)
    home.write(CLAUDE, json.dumps({"env": {"ANTHROPIC_BASE_URL": GATEWAY} if is_in_file else {}}))
    setup("--yes")
    other = "https://other.example"
    redirection = redirect(Options(), load(Options()), {"ANTHROPIC_BASE_URL": other}, ["claude"])
    assert agent_upstream_name(GATEWAY if is_in_file else other) in redirection.programs["claude"]


def test_it_warns_if_no_hook_can_start_the_service(home, setup):
    home.write(CLAUDE, '{"disableAllHooks": true}')
    assert "after a reboot it cannot connect" in setup("--yes")


def test_without_its_record_undo_names_the_files_to_change(home, setup):
    setup("--yes")
    edits.record_file().write_text("")
    assert str(edits.record_file()) in setup("--undo", status=1)
    edits.record_file().unlink()
    assert f"Change its base URL in {home.path / CLAUDE}" in setup("--undo")


def test_a_read_only_file_is_left_alone(home, setup):
    home.write(CLAUDE, "{}").chmod(0o444)
    assert "read-only" in setup("--yes")
    assert read(home, CLAUDE) == {}


def test_agents_follow_the_service_to_another_port(home, setup, taken):
    home.write(CONFIG, "# Mine.\n[policy]\nprofile = 'strict'\n")
    before = home.contents()
    setup("--yes")
    taken |= {8787, 8788}
    setup("--yes")
    assert read(home, CONFIG) == {"port": 8789, "policy": {"profile": "strict"}}
    assert read(home, CODEX)["openai_base_url"] == "http://127.0.0.1:8789/v1"
    assert len(read(home, CLAUDE)["hooks"]["SessionStart"]) == 1
    setup("--undo")
    assert home.contents() == before


def test_undo_needs_no_valid_configuration_but_waits_for_an_agents_file(home, setup):
    setup("--yes")
    pointed = (home.path / CLAUDE).read_text()
    home.write(CONFIG, "broken")
    home.write(CLAUDE, pointed + ",")
    assert "repair that file" in setup("--undo", status=1)
    assert service.launcher().exists() and not (home.path / CODEX).exists()
    home.write(CLAUDE, pointed)
    setup("--undo")
    assert not service.launcher().exists() and not (home.path / CLAUDE).exists()


@pytest.mark.parametrize("writes", range(10))
@pytest.mark.parametrize("is_run_again", [False, True])
def test_an_interruption_loses_nothing(home, setup, monkeypatch, writes, is_run_again):
    home.write(CLAUDE, json.dumps({"env": {"ANTHROPIC_BASE_URL": GATEWAY}}))
    before, left, write = home.contents(), iter(range(writes)), edits.write

    def interrupted(*arguments):
        if next(left, None) is None:
            raise KeyboardInterrupt
        write(*arguments)

    with monkeypatch.context() as patch:
        for module in (edits, steps):
            patch.setattr(module, "write", interrupted)
        setup("--yes", status=1)
    if is_run_again:
        setup("--yes")
        assert upstream_of(home, read(home, CLAUDE)["env"]["ANTHROPIC_BASE_URL"]) == GATEWAY
    setup("--undo")
    assert home.contents() == before


def test_if_the_service_does_not_start_nothing_is_left(home, setup, monkeypatch):
    monkeypatch.setattr(service, "wait_until_serving", lambda port: False)
    before = home.contents()
    assert "did not start" in setup("--yes", status=1)
    assert home.contents() == before


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Puts a service manager's program on the path, and returns the file that lists its calls."""

    def stand_in(name):
        (program := tmp_path / name).write_text('#!/bin/sh\necho "$@" >> "$0.calls"\n[ "$1" != kickstart ]\n')
        program.chmod(0o700)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        return tmp_path / f"{name}.calls"

    return stand_in


@pytest.mark.skipif(not shutil.which("systemd-analyze") and not os.environ.get("CI"), reason="needs systemd-analyze")
def test_systemd_gets_a_valid_unit(home, setup, stand_in, tmp_path):
    calls, before = stand_in("systemctl"), home.contents()
    setup("--yes")
    unit = home.path / ".config/systemd/user/loopstop.service"
    variables = {"XDG_RUNTIME_DIR": str(tmp_path), "HOME": str(tmp_path)}
    command = [shutil.which("systemd-analyze"), "--user", "verify", shutil.copy(unit, tmp_path)]
    verified = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    assert "loopstop" not in verified.stderr
    assert "hooks" not in read(home, CLAUDE)
    setup("--undo")
    expected = [f"enable {unit}", "restart loopstop.service", "disable --now loopstop.service"]
    assert calls.read_text().replace("--user ", "").splitlines()[1:] == expected
    assert home.contents() == before


def test_launchd_gets_a_valid_property_list(home, setup, stand_in):
    calls, before = stand_in("launchctl"), home.contents()
    setup("--yes")
    job = plistlib.loads((home.path / "Library/LaunchAgents/loopstop.plist").read_bytes())
    assert job["KeepAlive"] and os.access(job["ProgramArguments"][0], os.X_OK)
    setup("--undo")
    verbs = [call.split()[0] for call in calls.read_text().splitlines()]
    assert verbs == ["print", "kickstart", "bootstrap", "bootout"]
    assert home.contents() == before


WITH_API_KEY = '{"security": {"auth": {"selectedType": "gemini-api-key"}}}'


@pytest.mark.parametrize("line", ["export GOOGLE_GEMINI_BASE_URL='{}'  # ours", "GOOGLE_GEMINI_BASE_URL: {}"])
def test_gemini_cli_keeps_its_gateway_and_the_rest_of_that_line(home, setup, line):
    home.write(".gemini/settings.json", WITH_API_KEY)
    file = home.write(".gemini/.env", f"A=1\n{line.format(GATEWAY)}\n")
    setup("--yes")
    url = f"{ORIGIN}/{agent_upstream_name(GATEWAY)}"
    assert file.read_text() == f"A=1\n{line.format(url)}\n" and upstream_of(home, url) == GATEWAY
    file.write_text(file.read_text() + "B=2\n")
    setup("--undo")
    assert file.read_text() == f"A=1\n{line.format(GATEWAY)}\nB=2\n"


def test_gemini_cli_gets_one_line(home, setup):
    home.write(".gemini/settings.json", WITH_API_KEY)
    file = home.write(".gemini/.env", "GEMINI_API_KEY=AIza-1")
    before = home.contents()
    output = setup("--yes")
    assert "AIza-1" not in output
    assert "New sessions of Claude Code, Codex and Gemini CLI are guarded." in output
    assert file.read_text() == f"GOOGLE_GEMINI_BASE_URL={ORIGIN}\nGEMINI_API_KEY=AIza-1"
    assert "nothing to change" in setup()
    setup("--undo")
    assert home.contents() == before


@pytest.mark.parametrize(("settings", "words"), [("{}", "/auth"), (WITH_API_KEY, "would hide")])
def test_gemini_cli_is_left_alone_where_it_would_break(home, setup, settings, words):
    home.write(".gemini/settings.json", settings)
    home.write(".env", "GEMINI_API_KEY=AIza-1")
    assert words in setup("--yes")
    assert not (home.path / ".gemini/.env").exists()
