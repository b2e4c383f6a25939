import os
import re
from pathlib import Path

from tests.commands import finish, start


async def test_the_demo_shows_its_four_runs_and_keeps_nothing(http):
    process = await start("demo", "--dashboard")
    shown = (await process.stdout.readuntil(b"Ctrl-C")).decode()

    url, token_file = re.search(r"Dashboard: (\S+) \(its token is in (.+)\)", shown).groups()
    runs = await http.get(
        f"{url}/api/runs", headers={"authorization": f"Bearer {Path(token_file).read_text().strip()}"}
    )
    process.terminate()
    ran = await finish(process)

    introduction, unguarded, guarded, rescued, healthy = re.split(r"\n\d\. ", shown)
    assert "scripted" in introduction
    assert "No answer" in unguarded
    assert all(words in guarded for words in ("[Loopstop notice]", "times in all", "[loopstop]"))
    assert all(words in rescued for words in ("stronger model takes", "$74.00", "finished on its own model"))
    assert "Left alone" in healthy
    assert len(runs.json()["runs"]) == 3
    assert (ran.status, ran.err) == (0, "")
    assert not Path(token_file).parent.exists()
    assert not list(Path(os.environ["XDG_DATA_HOME"]).iterdir())
