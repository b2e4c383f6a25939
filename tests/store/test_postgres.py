"""How PostgreSQL is made to plan a request's statements."""

import pytest


@pytest.mark.parametrize("db", ["postgres"], indirect=True)
async def test_a_write_that_must_scan_starts_no_parallel_worker(store):
    scans = " UNION ALL ".join(["SELECT state, SUM(money) FROM reservations WHERE teams LIKE '%x%' GROUP BY state"] * 3)
    plan = str(await store.write(lambda transaction: transaction.fetch(f"EXPLAIN {scans}")))
    assert "Seq Scan" in plan
    assert "Gather" not in plan
