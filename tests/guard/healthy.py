"""Kinds of healthy repetition that look like a loop. Each is given by what its nth turn does."""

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

HEALTHY = {}


def healthy(name, turns, turn, task="Sort this out.", has_tools=True, before=(), after=()):
    HEALTHY[name] = Script(conversation(task, [before, *map(turn, range(turns)), after]), has_tools)


healthy("paging_through_a_file", 30, lambda n: step("read_file", {"path": "a.py", "offset": n * 5}, numbered(n * 5, 5)))
healthy(
    "paging_with_much_overlap", 30, lambda n: step("read_file", {"path": "a.py", "offset": n * 3}, numbered(n * 3, 40))
)
healthy(
    "paging_by_cursor_through_empty_pages",
    20,
    lambda n: step("list", {"cursor": fresh_id(n)}, {"rows": [], "next": fresh_id(n + 1)}),
)
healthy(
    "paging_past_a_few_empty_pages", 30, lambda n: step("list", {"page": n}, {"rows": [word(n)] if n % 5 == 0 else []})
)
healthy("a_few_searches_that_find_nothing", 6, lambda n: step("search", {"q": prose(n, 1)}, "No results"))
healthy("paging_through_bare_ids", 30, lambda n: step("list", {"page": n}, [{"id": n * 3 + at} for at in range(3)]))
healthy(
    "paging_through_uuids", 30, lambda n: step("list", {"page": n}, {"keys": [fresh_id(n * 4 + at) for at in range(4)]})
)
healthy(
    "paging_through_numbers",
    30,
    lambda n: step("rows", {"offset": n * 9}, "\n".join(f"{n * 9 + at},{n * at % 7}" for at in range(9))),
)
healthy(
    "paging_through_chinese",
    20,
    lambda n: step("next_page", {}, "第" + "".join(chr(0x4E00 + n * 50 + at) for at in range(50)) + "。完"),
)
healthy(
    "scrolling_with_screenshots",
    30,
    lambda n: step("scroll", {"by": 600}, "ok") + step("screenshot", {}, f"[image {word(n)}]"),
)
healthy(
    "clicking_next_and_looking",
    30,
    lambda n: step("click", {"ref": "next"}, "Clicked") + step("snapshot", {}, f"{prose('page', 60)}\n{word(n)}"),
)
healthy(
    "pressing_a_key_twice_between_looks",
    20,
    lambda n: step("press", {"key": "Tab"}, "ok") * 2 + step("snapshot", {}, f"{prose('page', 60)}\n{word(n)}"),
)
healthy(
    "returning_to_a_list_between_items",
    30,
    lambda n: step("back", {}, prose("list", 30)) + step("open", {"row": n}, prose(n)),
)
healthy(
    "returning_to_a_list_between_similar_items",
    30,
    lambda n: step("back", {}, prose("list", 30)) + step("open", {"row": n}, f"{prose('frame', 30)}\n{word(n)}"),
)
healthy(
    "filling_in_forms",
    30,
    lambda n: (
        step("type", {"text": word(n)}, "ok")
        + step("click", {"ref": "save"}, "ok")
        + step("click", {"ref": "new"}, "ok")
    ),
)
healthy("a_counter_that_is_the_content", 40, lambda n: step("increment", {}, str(n)))
healthy("draining_a_queue", 40, lambda n: step("process_batch", {}, f"Processed 50 rows, {2000 - n * 50} remaining"))
healthy(
    "taking_jobs_from_a_queue", 30, lambda n: step("pop", {}, {"job_id": 100 + n}) + step("ack", {"job": 100 + n}, "ok")
)
healthy("making_fresh_ids", 20, lambda n: step("uuid", {}, fresh_id(n)))
healthy("sums_with_one_answer", 20, lambda n: step("calculate", {"sum": f"{n} + {20 - n}"}, "20"))
healthy("guessing_a_number", 14, lambda n: step("guess", {"number": 2 ** (14 - n)}, "lower"))
healthy(
    "rolling_a_die_as_asked",
    30,
    lambda n: step("roll", {}, str(random.Random(n).randint(1, 6))),
    "Roll the die 30 times.",
)
healthy(
    "rerunning_a_test_as_asked",
    10,
    lambda n: shell("pytest a.py", f"1 passed in 0.{n + 11}s"),
    "Is it flaky? Run it ten times.",
)
healthy("checking_twice_more", 3, lambda n: shell("pytest", "9 passed"))
healthy("writing_many_records", 60, lambda n: step("add_user", {"name": word(n), "role": "guest", "team": "ops"}, "ok"))
healthy("creating_many_tickets", 40, lambda n: step("create_ticket", {"title": f"Part {n}"}, {"id": fresh_id(n)}))
healthy("one_message_to_many_people", 30, lambda n: step("send", {"to": word(n), "text": prose("mail", 3)}, "sent"))
healthy("filling_a_grid", 60, lambda n: step("set_cell", {"row": n // 8, "column": n % 8, "value": n % 3}, "ok"))
healthy(
    "a_growing_document", 25, lambda n: step("write_file", {"path": "a.md", "text": prose("doc", n + 1)}, "Saved a.md")
)
healthy("silent_commands", 40, lambda n: shell(f"mkdir -p out/{word(n)}"))
healthy(
    "two_passes_over_the_same_files", 40, lambda n: shell(f"{'touch' if n < 20 else 'chmod 600'} out/{NAMES[n % 20]}")
)
healthy(
    "greps_for_names_in_the_task",
    30,
    lambda n: shell(f"grep -r {NAMES[n]} .", "", 1),
    "Are these unused? " + ", ".join(NAMES),
)
healthy("greps_for_names_of_its_own", 15, lambda n: shell(f"grep -r {NAMES[n]} .", "", 1))
healthy(
    "searches_for_names_in_the_task",
    20,
    lambda n: step("search", {"q": f"{NAMES[n]} recall notice"}, "No results"),
    "Any recalls? " + ", ".join(NAMES),
)
healthy(
    "searches_for_korean_names_in_the_task",
    8,
    lambda n: step("search", {"q": f"{'가나다라마바사아'[n]}온상사 제재"}, "결과 없음"),
    "제재 대상인지 확인해줘: " + ", ".join(f"{first}온상사" for first in "가나다라마바사아"),
)
healthy(
    "listed_ids_that_are_all_gone",
    30,
    lambda n: step("delete", {"id": 500 + n}, f"Error: {500 + n} not found"),
    before=step("list", {}, [{"id": 500 + n} for n in range(30)]),
)
healthy(
    "listed_links_that_are_all_dead",
    25,
    lambda n: step("fetch", {"url": f"http://a.test/{NAMES[n]}"}, "404 Not Found"),
    before=step("read_file", {"path": "links"}, "\n".join(f"http://a.test/{name}" for name in NAMES)),
)
healthy(
    "hosts_that_are_all_well",
    30,
    lambda n: step("get_health", {"host": f"web-{n}"}, {"host": f"web-{n}", "healthy": True}),
)
healthy(
    "listed_files_that_are_all_alike",
    25,
    lambda n: step("read_file", {"path": f"{NAMES[n]}/LICENSE"}, prose("licence")),
    before=shell("ls", "\n".join(NAMES)),
)
healthy(
    "a_few_wrong_guesses",
    10,
    lambda n: step("read_file", {"path": word(n)}, "Error: no such file"),
    after=shell("ls", prose("ls")),
)
healthy(
    "a_few_variants_before_one_works",
    3,
    lambda n: shell("tar x " + " ".join(NAMES[: n + 3]), "bad option", 2),
    after=shell("unzip a", "a.txt"),
)
healthy(
    "a_few_rewordings_before_one_works",
    3,
    lambda n: step("search", {"q": ASKING[n].format("Orvel Museum")}, "None"),
    after=step("search", {"q": "Orvel"}, prose(1)),
)
healthy(
    "reading_again_after_a_summary",
    20,
    lambda n: step("read_file", {"path": NAMES[n]}, prose(n)),
    after=[message for n in range(8) for message in step("read_file", {"path": NAMES[n]}, prose(n))],
)
healthy(
    "reading_three_files_twice",
    6,
    lambda n: (
        step("read_file", {"path": NAMES[n % 3]}, prose(n % 3))
        if n != 3
        else shell("ls", prose("ls")) + step("read_file", {"path": NAMES[0]}, prose(0))
    ),
)
healthy(
    "looking_closer_at_a_file",
    6,
    lambda n: shell(f"sed -n {n * 20 + 1},{n * 20 + 20}p a.py", "\n".join(SOURCE[n * 20 : n * 20 + 20])),
    before=shell("cat a.py", "\n".join(SOURCE)),
)
healthy("looking_up_a_range_of_ids", 30, lambda n: step("lookup_user", {"user": f"u{n}"}, "active"))
healthy("searching_for_a_range_of_codes", 30, lambda n: step("search", {"q": f"SKU-{1000 + n}"}, "In stock"))
healthy("timing_something", 15, lambda n: step("measure", {}, f"{12 + n / 10} ms"))
healthy("watching_a_countdown", 30, lambda n: step("oven", {}, f"{300 - n * 10}s remaining"))
healthy("twenty_questions", 20, lambda n: step("ask", {"question": f"Is it a {word(n)}?"}, "No."))
healthy(
    "bisecting",
    12,
    lambda n: shell("git bisect bad", f"{prose('frame', 4)}\n{word(n)}") + shell("make check", "broken", 2),
)
healthy(
    "two_known_pages_before_each_item",
    20,
    lambda n: (
        step("goto", {"page": "home"}, prose("home"))
        + step("goto", {"page": "list"}, prose("list"))
        + step("open", {"row": n}, f"{prose('frame', 30)}\n{word(n)}")
    ),
)
healthy(
    "three_known_pages_before_each_item",
    20,
    lambda n: (
        [message for page in NAMES[:3] for message in step("goto", {"page": page}, prose(page))]
        + step("open", {"row": n}, prose(n))
    ),
)
healthy(
    "logs_full_of_errors",
    15,
    lambda n: step("logs", {"of": word(n)}, f"ERROR 2031-04-02 10:00:00 timed out: {prose(n, 1)}"),
)
healthy("a_different_failure_each_time", 25, lambda n: shell(f"lint {word(n)}.py", prose(n, 2), 1))
healthy(
    "edits_until_a_test_passes",
    14,
    lambda n: step("edit", {"new": prose(n, 1)}, "Edited") + shell("pytest", "1 failed", 1),
)
healthy(
    "edits_and_tests_in_one_call",
    12,
    lambda n: step("run_code", {"code": prose(n, 3)}, "Traceback (most recent call last):\nAssertionError"),
)
healthy(
    "ever_fewer_failing_tests",
    40,
    lambda n: step("edit", {"new": prose(n, 1)}, "Edited") + shell("pytest", f"{41 - n} failed", 1),
)
healthy(
    "a_long_refactoring",
    60,
    lambda n: (
        step("edit", {"new": prose(n, 1)}, "Edited") + shell("pytest", "9 passed") + shell("git status", "M a.py")
    ),
)
healthy(
    "todo_updates_between_edits",
    25,
    lambda n: step("todo_write", {"done": NAMES[:n]}, "Updated") + step("edit", {"new": word(n)}, "Edited"),
)
healthy("thinking_for_a_while", 18, lambda n: step("think", {"thought": prose(n, 1)}, "Noted."))
healthy("polling_with_progress", 90, lambda n: step("job", {}, {"state": "running", "done": n}))
healthy("polling_unchanged", 55, lambda n: step("job", {}, {"state": "IN_PROGRESS"}))
healthy("polling_in_korean", 20, lambda n: step("job", {}, "작업이 진행 중입니다"))
healthy("polling_that_reads_as_an_error", 20, lambda n: step("download", {}, "Error: the export is not ready"))
healthy("polling_several_jobs", 90, lambda n: step("job", {"id": n % 3}, "still running"))
healthy(
    "polling_one_build_after_another",
    4,
    lambda n: step("push", {"commit": word(n)}, "ok") + step("ci", {}, "pending") * 30,
)
healthy(
    "polling_a_running_process",
    30,
    lambda n: step(
        "write_stdin", {"session_id": 4, "chars": ""}, f"Chunk ID: {n:06x}\nProcess running with session ID 4"
    ),
)
healthy("sleeping_for_long", 120, lambda n: shell("sleep 60; ls out"))
healthy("sleeping_between_looks", 70, lambda n: step("wait", {"seconds": 30}, "ok") + step("count_files", {}, "0"))
healthy(
    "waiting_for_a_server_to_boot", 12, lambda n: shell("sleep 5 && curl http://localhost:81", "Connection refused", 7)
)
healthy("tailing_a_growing_log", 40, lambda n: shell("tail -n 30 build.log", "\n".join(SOURCE[n : n + 30])))
healthy(
    "an_outage_that_passes",
    3,
    lambda n: step("quote", {}, "Error: 503 Service Unavailable"),
    after=step("quote", {}, "4.2"),
)
healthy(
    "a_source_that_recovers",
    5,
    lambda n: step("search", {"q": word(n)}, prose(n), ["", *["That is irrelevant."] * 3, "This is useful."][n]),
)
healthy(
    "sifting_listed_files",
    20,
    lambda n: step("read_file", {"path": NAMES[n]}, prose(n), "That one is not relevant."),
    before=shell("ls", "\n".join(NAMES)),
)
healthy("a_person_who_keeps_asking", 20, lambda n: step("door", {}, "shut") + said("It is shut.", "And now?"))
healthy("a_person_who_says_continue", 30, lambda n: said(prose(n), "continue"), has_tools=False)
healthy(
    "a_person_whose_code_still_fails",
    15,
    lambda n: said(f"Try:\n```py\nrun({word(n)})\n```", "Error: still broken"),
    has_tools=False,
)
healthy("one_answer_to_many_questions", 30, lambda n: said("Yes.", f"Is {n * 2} even?"), has_tools=False)
healthy(
    "moves_on_a_board",
    40,
    lambda n: step(
        "move",
        {"to": nth("NESE", n)},
        "\n".join("".join("@" if (row, column) == (n % 7, n // 7) else "." for column in range(7)) for row in range(7)),
    ),
)
healthy("deleting_pages", 20, lambda n: step("delete_page", {"page": n}, "ok"))
healthy(
    "two_tabs_between_fields",
    30,
    lambda n: step("type", {"text": word(n)}, "ok") + step("press", {"key": "Tab"}, "ok") * 2,
)
healthy(
    "work_beside_a_test_that_was_failing_all_along",
    30,
    lambda n: (
        step("read_file", {"path": NAMES[n]}, prose(n))
        + step("edit", {"new": word(n)}, "Edited")
        + shell("pytest", "1 failed", 1)
    ),
)
healthy(
    "a_repeat_and_then_a_different_failure_each_time",
    25,
    lambda n: shell(f"lint {word(n)}.py", prose(n, 2), 1),
    before=shell("ls", prose("ls")) * 2,
)
healthy(
    "searches_that_miss_in_new_words_between_hits",
    30,
    lambda n: step("search", {"q": word(n)}, f"No results. Did you mean {word(-n)}?" if n % 3 else prose(n)),
)
healthy(
    "one_note_before_each_record",
    30,
    lambda n: step("think", {"thought": "Now the next."}, "Noted.") + step("add_user", {"name": word(n)}, "ok"),
)
healthy(
    "reading_rows_of_numbers_with_one_call",
    60,
    lambda n: step("read_next", {}, " ".join(str(1000 + 40 * n + at) for at in range(40))),
)
healthy(
    "records_that_each_fail_in_their_own_way",
    60,
    lambda n: step("validate", {"record": n}, f"Error: missing {word(n)}"),
)
