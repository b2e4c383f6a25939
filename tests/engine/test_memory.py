import gc

from loopstop.guard.guard import Guard
from tests.provider import diligent


def guards():
    return sum(type(each) is Guard for each in gc.get_objects())


async def test_a_healthy_turn_is_freed_without_the_garbage_collector(provider, proxy, make_agent, stream):
    provider.script = diligent(12)
    gc.disable()
    try:
        before = guards()
        await make_agent(proxy, stream=stream).run()
        assert guards() - before <= 2  # the latest may still be ending
    finally:
        gc.enable()
