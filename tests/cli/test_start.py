"""What commands load at their start, and what they say when the system lacks something."""

import sqlite3
import subprocess
import sys

import pytest
from click.testing import CliRunner

from loopstop.cli import COMMANDS, main
from loopstop.cli.demo.model import demo_script, scripted_model
from loopstop.cli.exit_status import STOPPED
from tests import saved
from tests.commands import environment, loopstop

HEAVY = {"genai_prices", "huggingface_hub", "jinja2", "litestar", "numpy", "onnxruntime", "psutil"}
EMBEDDING_LIBRARIES = ("faiss", "huggingface_hub", "numpy", "onnxruntime", "tokenizers")


def python(script):
    return subprocess.run([sys.executable, "-c", script], env=environment(), capture_output=True, text=True, check=True)


def test_help_lists_every_command():
    listed = CliRunner().invoke(main, ["--help"]).output.partition("\nCommands:\n")[2]
    assert [line.split()[0] for line in listed.splitlines() if line[2] != " "] == list(COMMANDS)


def test_help_loads_nothing_that_only_the_work_needs():
    script = f"""
import sys
from loopstop.cli import main
for name in {list(COMMANDS)}:
    main([name, "--help"], standalone_mode=False)
print(*sys.modules, file=sys.stderr)
"""
    assert not {*HEAVY, "aiohttp", "structlog", "uvicorn"} & set(python(script).stderr.split())


def test_run_can_start_its_command_before_anything_heavy_is_loaded():
    assert not HEAVY & set(python("import sys, loopstop.cli.run.guarding; print(*sys.modules)").stdout.split())


@pytest.fixture
def without_embedding_libraries(tmp_path):
    """The variables for a Python in which they are absent, and the default model is wanted."""
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({EMBEDDING_LIBRARIES}))")
    return {"PYTHONPATH": f"{tmp_path}:{environment().get('PYTHONPATH', '')}", "LOOPSTOP_EMBEDDER": ""}


async def test_without_the_embedding_libraries_a_loop_is_stopped_and_the_user_is_told(without_embedding_libraries):
    agent = """
import asyncio, os
from loopstop.cli.demo.agent import work
from loopstop.cli.demo.model import LOOPING_TASK

async def main():
    async for step in work(os.environ["OPENAI_BASE_URL"], "sk-test", LOOPING_TASK):
        pass

asyncio.run(main())
"""
    async with scripted_model(demo_script) as model:
        ran = await loopstop(
            "run", "--upstream", model, "--", sys.executable, "-c", agent, **without_embedding_libraries
        )
    assert ran.status == STOPPED
    assert "the guard only counts repeats: onnxruntime is not installed" in ran.err
    checked = await loopstop("check", "--offline", **without_embedding_libraries)
    assert checked.status == 0
    assert "onnxruntime is not installed" in checked.out


@pytest.mark.parametrize("command", ["runs", "report", "show 1", "keys list", "calibrate", "check --offline"])
def test_an_old_sqlite_is_named_and_the_store_is_left_alone(command, tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.34.1")
    (db := tmp_path / "store.db").touch()
    result = CliRunner(env={"LOOPSTOP_EMBEDDER": "off"}).invoke(main, [*command.split(), "--db", str(db)])
    assert result.exit_code == 1
    assert "needs SQLite 3.35 or later, but this Python has 3.34.1" in result.output
    assert db.read_bytes() == b""


@pytest.mark.parametrize(("no_color", "is_styled"), [("", True), ("1", False)])
def test_no_color_holds_for_every_command(monkeypatch, tmp_path, no_color, is_styled):
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setenv("LOOPSTOP_EMBEDDER", "off")
    (file := tmp_path / "run.jsonl").write_text(saved.json_lines(saved.chat(saved.LOOP)))
    db = str(tmp_path / "new.db")

    for arguments in (["check", "--offline", "--db", db], ["report", "--db", db], ["replay", str(file)]):
        assert ("\x1b[" in CliRunner().invoke(main, arguments, color=True).stdout) is is_styled, arguments
