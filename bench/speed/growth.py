"""How the cost of a request grows with its history, in each dialect."""

from bench.speed import proxies, wire
from bench.speed.agents import agents_of
from bench.speed.pauses import LOOP_STEPS
from bench.speed.provider import providing
from bench.speed.workloads import reading, then_looping

LENGTHS = (200, 2000)  # steps of a kilobyte
MEASURED = 100  # steps at the end
REPEATS = 3


async def growth(_):
    """A healthy step; and the rest of a loop, which gets an opinion, a fold, a rescue and a stop."""
    with proxies.loopstop("--config", "bench/speed/large.toml") as target:
        for dialect in wire.DIALECTS:
            for steps in LENGTHS:
                run = then_looping(reading(steps), LOOP_STEPS)
                with providing([run], dialect, opinion="STUCK"):
                    async with agents_of(target, [run], dialect) as agent:
                        costs = [await _costs(target, agent, run) for _ in range(REPEATS)]
                step, loop = map(min, zip(*costs, strict=True))
                yield {"dialect": dialect, "steps": steps, "step ms": 1000 * step, "loop ms": 1000 * loop}


async def _costs(target, agent, run):
    bodies = agent.requests_of(run, MEASURED + LOOP_STEPS + 2)
    await agent.ask(next(bodies))  # it brings all the earlier steps
    began = target.cpu()
    for _ in range(MEASURED):
        await agent.ask(next(bodies))
    healthy = target.cpu()
    while await agent.ask(next(bodies)):
        pass
    return (healthy - began) / MEASURED, target.cpu() - healthy
