from google import genai
from notes import TASK, VARIANT, read_note, report

client = genai.Client()
config = {"tools": [read_note], "automatic_function_calling": {"maximum_remote_calls": 100}}
chat = client.chats.create(model="gemini-3-flash-preview", config=config)
chunks = chat.send_message_stream(TASK) if VARIANT == "streamed" else [chat.send_message(TASK)]
report("".join(chunk.text or "" for chunk in chunks))
