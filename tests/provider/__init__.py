"""A provider stand-in on a real socket, and an agent on the official SDKs. Its model is scripted.

    async def test_a_loop_is_ended(provider, proxy, make_agent):        # fixtures from tests/conftest.py
        provider.script = stubborn()
        agent = make_agent(proxy, "messages", stream=True)              # or "chat", "responses"
        last = await agent.run()
        assert "[loopstop]" in last.text and last.action == "finish"
        assert provider.asked[-1].notices

`provider.script` is a function from `Asked` to `Reply` (it may be async), or a list of replies, of which
the last repeats. A `Reply` can also be slow, stall, break off, or be an error or any bytes. The provider
speaks all three dialects, streamed or not, and answers 400 where a real one would; the fixture fails
a test in which that happened, unless the test clears `provider.rejections`.

Nothing here imports the product, so that its dialects are checked against a second reading of the APIs.
"""

from tests.provider.agent import DIALECTS, Agent, Heard
from tests.provider.script import Asked, Call, Reply, Said, diligent, own_reasoning_only, require, stubborn
from tests.provider.server import Provider

__all__ = [
    "DIALECTS",
    "Agent",
    "Asked",
    "Call",
    "Heard",
    "Provider",
    "Reply",
    "Said",
    "diligent",
    "own_reasoning_only",
    "require",
    "stubborn",
]
