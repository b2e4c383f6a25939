"""Where commands find the configuration without `--config`."""

import pytest
from click.testing import CliRunner

from loopstop.cli import main


@pytest.fixture
def complaint(tmp_path, monkeypatch):
    """Each file holds an unknown setting that is named for its place, so the error says which was read."""
    for place in ("named", "xdg/loopstop", "home/.config/loopstop", "work", "work/loopstop"):
        (tmp_path / place).mkdir(parents=True)
        (tmp_path / place / "loopstop.toml").write_text(f"in_{place.split('/')[0]} = 1")
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "xdg"))
    return lambda *arguments, **variables: CliRunner(env=variables).invoke(main, arguments).output


@pytest.mark.parametrize("command", ["runs", "report", "keys list", "calibrate", "check --offline"])
def test_commands_read_the_default_file(complaint, command):
    assert "in_xdg" in complaint(*command.split())


def test_the_option_comes_first_and_then_the_variable(complaint):
    assert "in_work" in complaint("runs", "--config", "loopstop.toml", LOOPSTOP_CONFIG="../named/loopstop.toml")
    assert "in_named" in complaint("runs", LOOPSTOP_CONFIG="../named/loopstop.toml")
    assert "cannot be read" in complaint("runs", LOOPSTOP_CONFIG="../mistyped.toml")


@pytest.mark.parametrize("folder", [None, "", "."])
def test_the_working_folder_is_never_searched(complaint, folder):
    assert "in_home" in complaint("runs", XDG_CONFIG_HOME=folder)
