"""What a request reads of its ancestry when its lineage is not in the cache."""

import copy

import pytest

from loopstop.engine.cache import SNAPSHOT_AFTER
from loopstop.store import ancestry
from tests.provider import Call, Reply, diligent


@pytest.fixture
def reads(monkeypatch):
    """The number of turns in each read."""
    lengths, read = [], ancestry.read

    async def counted(*arguments):
        lengths.append(len(ancestors := await read(*arguments)))
        return ancestors

    monkeypatch.setattr(ancestry, "read", counted)
    return lengths


@pytest.mark.parametrize("fork_goes_first", [False, True])
async def test_forks_that_take_turns_read_their_ancestry_once(provider, proxy, make_agent, reads, fork_goes_first):
    provider.script = diligent(30)
    parent, forks = make_agent(proxy), [make_agent(proxy), make_agent(proxy)]
    await parent.run(limit=10)
    for number, fork in enumerate(forks):
        fork.history = copy.deepcopy(parent.history)
        fork.history[-1]["content"] += f" Variant {number}."
    for _ in range(5):
        for agent in [*forks, parent] if fork_goes_first else [parent, *forks]:
            await agent.step()
    assert len({record.run for record in proxy.records}) == 3
    assert reads == [10, 10]


async def test_agents_that_miss_the_cache_at_every_step_read_only_their_latest_turns(
    provider, start_proxy, make_agent, reads, db
):
    provider.script = lambda asked: Reply(calls=[Call("read", {"page": min(asked.step, 50)})])
    proxy = await start_proxy(cache="1KB", db=db)
    agents = [make_agent(proxy), make_agent(proxy)]
    for number, agent in enumerate(agents):
        await agent.run(f"Read the book number {number}.", limit=1)
    while "[loopstop]" not in (await agents[0].step()).text:
        await agents[1].step()
    assert len(reads) > 100
    assert max(reads) == SNAPSHOT_AFTER + 1
    assert 52 < proxy.records[-1].step < 60


async def test_side_requests_of_a_long_run_read_only_its_latest_turns(provider, proxy, make_agent, http, reads):
    provider.script = diligent(100)
    agent = make_agent(proxy)
    await agent.run(limit=1)
    for _ in range(20):
        for _ in range(3):
            await agent.step()
        history = [*agent.history, {"role": "user", "content": "Give this a title."}]
        await http.post(f"{proxy.url}/v1/chat/completions", json={"model": "gpt-4o", "messages": history})
    assert len(reads) == 20
    assert max(reads) <= SNAPSHOT_AFTER + 3
