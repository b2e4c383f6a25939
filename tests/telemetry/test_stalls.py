import asyncio
import time

from loopstop.telemetry.stalls import claim_stalls
from tests.past import add_run


async def test_a_stalled_run_is_reported_once_however_many_processes_look(store):
    now = time.time()
    run = await add_run(store, ago=120, awaited_tool="build", due_at=now - 60)
    await add_run(store, awaited_tool="build", due_at=now + 60)
    await add_run(store, awaited_tool="idle by now", due_at=now - 3000)

    claimed = await asyncio.gather(*(claim_stalls(store, now) for _ in range(4)))

    [alert] = [alert for alerts in claimed for alert in alerts]
    assert (alert.kind, alert.run, alert.key_name) == ("stalled", run, "ci")
    assert "2 min for build" in alert.finding
    assert await claim_stalls(store, now) == []
