"""Kinds of loop. Each is given by what its nth turn does."""

import random

from tests.guard.scripts import (
    ASKING,
    NAMES,
    SOURCE,
    Script,
    conversation,
    fresh_id,
    nth,
    numbered,
    prose,
    said,
    shell,
    step,
    word,
)

LOOPS = {}
HITS = [prose(("hit", n), 1) for n in range(5)]
TOPICS = ["退款", "退货", "换货", "售后", "保修", "赔付", "返款", "撤单", "取消", "补偿"]


def loop(name, stop_by, turn, task="Sort this out.", has_tools=True, turns=80):
    LOOPS[name] = Script(conversation(task, map(turn, range(turns))), has_tools, stop_by)


def shuffled(n):
    return random.Random(n).sample(HITS, 4)


def codex(n, output, status):
    chunk = random.Random(n).getrandbits(24)
    return f"Chunk ID: {chunk:06x}\nWall time: 0.{n * 37 + 101} seconds\nProcess exited with code {status}\n{output}"


loop("one_failing_call", 5, lambda n: step("charge", {"card": 7}, "Error: card expired"))
loop("one_failure_that_does_not_say_so", 6, lambda n: step("charge", {"card": 7}, "nope"))
loop("one_successful_read", 6, lambda n: step("read_file", {"path": "a.ini"}, prose("ini")))
loop(
    "arguments_in_changing_order",
    5,
    lambda n: step("seat", nth(['{"a":1,"b":2}', '{"b": 2, "a": 1}'], n), "Error: sold"),
)
loop("changing_thoughts", 6, lambda n: shell("make", "no rule for all", 2, prose(n, 1)))
loop("changing_descriptions", 8, lambda n: step("bash", {"command": "ls out", "description": prose(n, 1)}, "a.txt"))
loop("chunk_ids_and_wall_times", 6, lambda n: step("exec_command", {"cmd": "npm test"}, codex(n, "missing script", 1)))
loop("chunk_ids_on_a_success", 6, lambda n: step("exec_command", {"cmd": "git status"}, codex(n, "clean", 0)))
loop("fresh_ids_in_one_error", 6, lambda n: step("close", {"id": 3}, {"error": "locked", "trace": fresh_id(n)}))
loop("a_counter_in_one_error", 6, lambda n: step("login", {}, f"Login failed (attempt {n + 1})"))
loop(
    "an_unlabelled_number_in_one_error", 9, lambda n: step("sync", {}, f"Error: worker {n * 7 + 300} rejected the job")
)
loop(
    "a_clock_in_one_result",
    6,
    lambda n: step("get_stock", {}, f"As of 2031-04-02 10:{n // 9:02}:{n * 5 % 60:02}: 4 left"),
)
loop("one_message_sent_again", 6, lambda n: step("post", {"text": "Hello"}, {"ok": True, "id": 4100 + n}))
loop("one_mail_queued_again", 8, lambda n: step("send_mail", {"to": "al"}, {"status": "queued", "id": fresh_id(n)}))
loop("one_list_in_changing_order", 15, lambda n: step("list_rooms", {}, "\n".join(random.Random(n).sample(NAMES, 40))))
loop(
    "two_failing_tools_in_turn",
    8,
    lambda n: step(nth(["mount", "format"], n), {}, nth(["Error: raw", "Error: busy"], n)),
)
loop(
    "two_agents_hand_over_to_each_other",
    8,
    lambda n: step(f"transfer_to_{nth('ab', n)}", {}, {"assistant": nth("ab", n)}),
)
loop("a_cycle_of_three", 10, lambda n: step("read_file", {"path": NAMES[n % 3]}, prose(n % 3)))
loop("a_cycle_of_twelve", 22, lambda n: step("read_file", {"path": NAMES[n % 12]}, prose(n % 12)))
loop("a_cycle_of_clicks", 12, lambda n: step("click", {"on": NAMES[n % 3]}, f"Now at {word(('page', n % 3))}"))
loop(
    "a_change_undone_and_redone",
    12,
    lambda n: (
        step("write", {"path": "x.css", "text": nth(["a", "b"], n)}, "Saved")
        + step("check", {}, nth(["too wide", "too thin"], n))
    ),
)
loop(
    "one_query_through_rotating_tools",
    10,
    lambda n: step(f"search_{nth('abc', n)}", {"q": "Orvel fares"}, "Nothing found"),
)
loop(
    "a_reworded_search_with_shuffled_hits",
    9,
    lambda n: step("search", {"q": nth(ASKING, n).format("Orvel Museum")}, "\n".join(shuffled(n))),
)
loop(
    "shuffled_hits_in_one_line_of_json",
    9,
    lambda n: step(
        "search", {"q": nth(ASKING, n).format("Orvel Museum")}, {"hits": [{"text": hit} for hit in shuffled(n)]}
    ),
)
loop(
    "a_reworded_search_that_is_echoed",
    8,
    lambda n: step(
        "search", {"q": (q := nth(ASKING, n).format("Orvel Museum"))}, f'Your search for "{q}" matched no pages.'
    ),
)
loop(
    "a_reworded_search_in_korean",
    8,
    lambda n: step(
        "search",
        {"q": f"누리호텔 체크인 {nth(['시간', '시각', '안내', '규칙', '절차', '요령', '정보'], n)}"},
        "결과 없음",
    ),
)
loop(
    "a_reworded_search_in_chinese",
    8,
    lambda n: step("search", {"q": (q := f"星河商城{nth(TOPICS, n)}政策")}, f"没有找到与{q}相关的内容"),
)
loop(
    "a_setting_tweaked_and_echoed",
    8,
    lambda n: step("fetch", {"url": "http://a.test", "timeout": n + 5}, f"Error: 401 (timeout={n + 5})"),
)
loop("paging_past_the_end", 12, lambda n: step("list_orders", {"page": n + 1}, {"page": n + 1, "orders": []}))
loop("shifted_rereads", 14, lambda n: step("read_file", {"path": "a.py", "offset": n}, numbered(n, 40 if n else 150)))
loop(
    "shifted_rereads_by_shell",
    14,
    lambda n: shell(
        f"sed -n {n + 1},{n + 41}p a.py" if n else "cat a.py", "\n".join(SOURCE[n : n + 41 if n else None])
    ),
)
loop(
    "guessed_paths",
    12,
    lambda n: step("read_file", {"path": f"etc/{word(n)}.yml"}, f"Error: no file etc/{word(n)}.yml"),
)
loop(
    "ever_more_flags",
    9,
    lambda n: shell("pip install leftpad " + " ".join(f"--{name}" for name in map(word, range(n))), "denied", 1),
)
loop(
    "an_outage_that_never_ends",
    7,
    lambda n: step("quote", {"of": "tin"}, "Error: 503 Service Unavailable"),
)
loop("a_tool_that_does_not_exist", 12, lambda n: step("browse", {"topic": word(n)}, "Error: unknown tool browse"))
loop("broken_arguments", 5, lambda n: step("save", '{"text": "abc', "Error: the arguments are not JSON"))
loop("one_todo_list_written_again", 6, lambda n: step("todo_write", {"todos": ["fix it"]}, "Updated"))
loop("thinking_without_end", 30, lambda n: step("think", {"thought": prose(n, 1)}, "Noted."))
loop(
    "a_new_note_between_the_same_calls",
    40,
    lambda n: step("think", {"thought": prose(n, 1)}, "Noted.") + step("get_plan", {}, "none"),
)
loop("announcing_that_it_is_done", 30, lambda n: shell(f"echo finished {word(n)}", f"finished {word(n)}"))
loop("a_poll_that_never_ends", 68, lambda n: step("job", {"id": 1}, {"state": "queued"}))
loop(
    "edits_that_never_move_the_check",
    50,
    lambda n: step("edit", {"new": prose(n, 1)}, "Edited") + shell("pytest", "1 failed", 1),
)
loop(
    "results_judged_useless",
    7,
    lambda n: step("search", {"q": word(n)}, prose(n), "That tells me nothing useful." if n else ""),
)
loop(
    "results_judged_useless_in_korean",
    7,
    lambda n: step("search", {"q": word(n)}, prose(n), "이 결과는 질문과 관련이 없습니다." if n else ""),
)
loop("format_errors", 6, lambda n: said("I have finished.", "No tool calls found in the response. Call a tool."))
loop("format_errors_with_changing_prose", 12, lambda n: said(prose(n, 1), "Error:\nno tool call. Now let's retry!"))
loop(
    "a_command_written_as_text",
    6,
    lambda n: said(f"{prose(n, 1)}\n```sh\n./up\n```", "./up: not executable"),
    has_tools=False,
)
loop(
    "numbered_react_steps",
    6,
    lambda n: said(f"Thought {n}: Again.\nAction {n}: Search[Orvel]", f"Observation {n}: None."),
    has_tools=False,
)
loop(
    "calls_as_text_with_changing_ids",
    6,
    lambda n: said(
        f"Calling tools:\n[{{'id': '{word(n)}', 'function': {{'name': 'load', 'arguments': {{}}}}}}]",
        f"Call id: call_{n}\nObservation:\nempty",
    ),
)
loop(
    "two_agents_thank_each_other",
    6,
    lambda n: said("Thank you, goodbye!", "You are welcome, goodbye!"),
    has_tools=False,
)
loop(
    "searches_that_miss_in_new_words",
    40,
    lambda n: step("search", {"q": word(n)}, f"No results. Did you mean {word(-n)}?"),
)
loop("a_process_id", 9, lambda n: step("sync", {}, f"worker {word(n)} says: nothing to do for this account"))
loop("a_token_meter", 8, lambda n: shell("git status", f"nothing to commit\ntokens used: {n * 1873}"))
loop("a_sleep_between_tries", 14, lambda n: shell("deployctl push", "refusé") if n % 2 else shell(f"sleep {n + 1}"))
loop(
    "a_reworded_remark_beside_one_call",
    14,
    lambda n: step("query", {"sql": "SELECT 1 FROM t", "why": " ".join(random.Random(n).sample(NAMES, 6))}, "0 rows"),
)
LONG_TEXT = prose("long text", 40)
loop("one_long_write_with_a_counter", 12, lambda n: step("write", {"attempt": n, "text": LONG_TEXT}, "ok"))
loop(
    "one_file_read_by_ever_other_commands",
    20,
    lambda n: shell(f"cat notes.txt | {word(n)} --{word((n, 1))} {word((n, 2))} {word((n, 3))}", prose("notes", 12)),
)
