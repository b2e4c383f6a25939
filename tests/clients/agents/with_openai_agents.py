from agents import Agent, ModelSettings, Runner, function_tool, set_default_openai_responses_transport
from notes import OUTPUT_TYPE, TASK, VARIANT, read_note, report

agent = Agent(name="clerk", model="gpt-4o", tools=[function_tool(read_note)], output_type=OUTPUT_TYPE)
if VARIANT == "websocket":
    set_default_openai_responses_transport("websocket")
    agent.model_settings = ModelSettings(store=False)
report(Runner.run_sync(agent, TASK, auto_previous_response_id=VARIANT in ("chained", "websocket")).final_output)
