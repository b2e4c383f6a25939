import subprocess

from langchain.agents import create_agent
from langchain.chat_models import init_chat_model
from langgraph_supervisor import create_supervisor
from notes import TASK, report


def shell(command: str) -> str:
    """Run a shell command."""
    return subprocess.getoutput(command)


model = init_chat_model("openai:gpt-4o")
reader = create_agent(model, tools=[shell], name="reader", system_prompt="You read notes with the shell.")
writer = create_agent(model, tools=[], name="writer", system_prompt="You polish answers.")
team = create_supervisor([reader, writer], model=model, prompt="You lead a reader and a writer.").compile()
report(team.invoke({"messages": [{"role": "user", "content": TASK}]})["messages"][-1].text)
