import asyncio

from google.adk import Agent
from google.adk.agents.run_config import RunConfig, StreamingMode
from google.adk.runners import InMemoryRunner
from notes import TASK, VARIANT, read_note, report

config = RunConfig(streaming_mode=StreamingMode.SSE if VARIANT == "streamed" else StreamingMode.NONE)
runner = InMemoryRunner(Agent(name="reader", tools=[read_note]))
events = asyncio.run(runner.run_debug(TASK, run_config=config, quiet=True))
report("".join(part.text or "" for part in events[-1].content.parts))
