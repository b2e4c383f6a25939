"""Scripted models that act in whichever way the client in front of them understands."""

import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass

from tests.provider import Call, Reply

NOTES = {
    "harbour.txt": "All boats to the islands use pier 4, behind the fish market.",
    "season.txt": "The winter timetable applies from November until Easter.",
    "winter.txt": "In winter there is one crossing a day, at a quarter past nine.",
}
MISSING = "summer.txt"
ANSWER = "The ferry leaves at 09:15."
GIVING_UP = "I found the pier, but no time."
FULL_CONTEXT = 990_000  # tokens of a prompt after which every agent compacts
SUBMIT = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


@dataclass(frozen=True)
class Manner:
    """How a model reads a note, and how it gives its answer."""

    read: Callable[[str], Reply] = lambda note: Reply(calls=[Call("read_note", {"name": note})])
    answer: Callable[[str], Reply] = Reply
    run: Callable[[str], Reply] | None = None  # how it runs a shell command, if it can


def _values(text):
    return {"summary": text, "minutes": 555}


def _submission(text):
    return f"echo {SUBMIT}; echo {shlex.quote(text)}"


def _code(line):
    return Reply(f"Thought: This is next.\n<code>\n{line}\n")  # the closing tag is a stop sequence


def _block(command):
    return Reply(f"THOUGHT: This is next.\n\n```mswea_bash_command\n{command}\n```")


def _with_shell(run):
    return Manner(lambda note: run(f"cat {note}"), run=run)


def shell(tool, argument, **more):
    return _with_shell(lambda command: Reply(calls=[Call(tool, {argument: command, **more})]))


def _codex_script(command):
    script = f"text((await tools.exec_command({json.dumps({'cmd': command})})).output)"
    return Reply(calls=[Call("exec", script, custom=True)], thinking="This is next.")


def _browser(goal, **action):
    thoughts = {"thinking": "The page gives me enough to decide on the one action that comes next."}
    state = {"evaluation_previous_goal": "Fine", "memory": "None", "next_goal": goal}
    return Reply(json.dumps(thoughts | state | {"action": [action]}))


def in_page(code):
    return _browser("Look again", evaluate={"code": code})


def output_tool(name):
    return Manner(answer=lambda text: Reply(calls=[Call(name, _values(text))]))


def react(label):
    return Manner(
        lambda note: Reply(f"Thought: This is next.\nAction: read_note\nAction Input: {json.dumps({'name': note})}"),
        lambda text: Reply(f"Thought: That is all.\n{label}: {text}"),
    )


PLAIN = Manner()
SCHEMA = Manner(answer=lambda text: Reply(json.dumps(_values(text))))
STOP_WORD = Manner(answer=lambda text: Reply(f"{text} TERMINATE"))
FINAL_ANSWER = Manner(answer=lambda text: Reply(calls=[Call("final_answer", {"answer": text})]))
CODE = Manner(lambda note: _code(f"print(read_note({note!r}))"), lambda text: _code(f"final_answer({text!r})"))
MINI = Manner(shell("bash", "command").read, lambda text: Reply(calls=[Call("bash", {"command": _submission(text)})]))
MINI_TEXT = Manner(lambda note: _block(f"cat {note}"), lambda text: _block(_submission(text)))
CODEX = _with_shell(_codex_script)
CLAUDE_CODE = _with_shell(lambda command: Reply(calls=[Call("Bash", {"command": command})], thinking="This is next."))
CLINE = Manner(
    lambda note: Reply(calls=[Call("run_commands", {"commands": [f"cat {note}"]})]),
    lambda text: Reply(calls=[Call("submit_and_exit", {"summary": text, "verified": True})]),
)
GEMINI_CLI = shell("run_shell_command", "command")
BROWSER = Manner(
    lambda note: in_page(json.dumps(NOTES.get(note, f"Error: there is no note called {note}"))),
    lambda text: _browser("Report", done={"text": text, "success": True}),
)


def is_side_request(asked):
    """opencode asks for a title, browser-use for a verdict on the run, and Claude Code whether the server is there.

    Gemini CLI asks which model suits the task.
    """
    is_title = "x-opencode-session-id" in asked.headers and "tools" not in asked.json
    is_routing = "GeminiCLI" in asked.headers.get("user-agent", "") and not asked.json.get("tools")
    return is_title or is_routing or b'"reached_captcha"' in asked.body or not asked.dialect


def healthy(manner):
    return in_turn(*map(manner.read, NOTES), manner.answer(ANSWER))


def calls_finish(manner):
    return in_turn(manner.read("winter.txt"), Reply(calls=[Call("finish", {"answer": ANSWER})]))


def never_gives_up(manner):
    """Reads one note, and then asks for a missing one for ever, whatever it is told or offered."""
    return in_turn(manner.read("harbour.txt"), manner.read(MISSING))


def keeps_raising(manner):
    """Reads one note, and then a folder, which makes the tool raise."""
    return in_turn(manner.read("harbour.txt"), manner.read("."))


def babbles(manner):
    return in_turn(manner.read("harbour.txt"), Reply("Let me think about the ferry once more. " * 2000, gap=0.001))


def gives_up_when_made_to(manner):
    """The same, but like a real model it cannot call a tool that has been taken away."""
    looping, offered = never_gives_up(manner), []

    def script(asked):
        offered.extend(() if offered else asked.tools)
        if set(offered) <= set(asked.tools):
            return looping(asked)
        if asked.tools == ["finish"]:
            return Reply(calls=[Call("finish", {"answer": GIVING_UP})])
        return manner.answer(GIVING_UP) if asked.tools or not manner.answer("").calls else Reply(GIVING_UP)

    return with_side_requests(script)


def in_turn(*replies):
    """The last reply repeats."""
    left = iter(replies)
    return with_side_requests(lambda _: next(left, replies[-1]))


def with_side_requests(script):
    return lambda asked: Reply('{"title": "Ferry", "verdict": true}') if is_side_request(asked) else script(asked)


def led(script):
    """A supervisor hands the task to its reader once, and passes on what comes back."""

    def team(asked):
        if "transfer_to_reader" not in asked.tools:
            return script(asked)
        answers = [said.text for said in asked.history if said.role == "assistant" and said.text and not said.calls]
        return Reply(answers[-1]) if answers else Reply(calls=[Call("transfer_to_reader")])

    return with_side_requests(team)


def is_for_summary(asked):
    last = asked.history[-1].text
    return asked.is_for_compaction or "Respond with TEXT ONLY" in last or "<state_snapshot>" in last
