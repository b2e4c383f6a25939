import os
import shutil

from browser_use import Agent, Browser, ChatOpenAI
from notes import TASK, report

browser = Browser(
    executable_path=shutil.which("chromium"),
    headless=True,
    chromium_sandbox=os.geteuid() != 0,
    enable_default_extensions=False,  # it would download them
)
history = Agent(task=TASK, llm=ChatOpenAI(model="gpt-4o"), browser=browser).run_sync()
report(history.final_result() or history.errors())
