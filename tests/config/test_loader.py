import json
import math
import pickle
import random
import tomllib
from pathlib import Path

import pytest
from msgspec.structs import replace

from loopstop.config import ConfigError, Options, load, schema
from loopstop.config.spelling import policy_as_toml
from loopstop.config.tables import Named
from loopstop.guard.history.steps import Call
from loopstop.guard.policy import (
    BALANCED,
    PROFILES,
    BreakerPolicy,
    JudgePolicy,
    Limits,
    OpinionPolicy,
    PeriodLimits,
    Policy,
    RescuePolicy,
    ToolPolicy,
)
from loopstop.guard.spending.spend import DOLLAR

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted((ROOT / "config").glob("*.toml"))
HASH = "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08"
SAMPLE = f"""
[policy.run]
tokens = 2_000_000
time = "30m"

[keys.ci]
sha256 = "{HASH}"
[keys.ci.policy]
profile = "strict"
[keys.ci.policy.day]
dollars = 50
tool_calls = 7
[keys.ci.policy.tools.search]
attempts = 3
"""


def test_without_a_file_it_relays_to_openai_and_anthropic_and_keeps_data_in_the_users_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    config = load(Options())
    assert (config.host, config.port, config.policy) == ("127.0.0.1", 8787, BALANCED)
    assert config.upstream.url == "https://api.openai.com/v1"
    assert config.anthropic_upstream.url == "https://api.anthropic.com/v1"
    assert Path(config.db).parent == config.dashboard.token_file.parent == tmp_path / "loopstop"


def test_a_keys_policy_lies_over_the_global_one_and_that_over_the_profile(configure):
    config = configure(SAMPLE)
    policy = config.policy_of(HASH)
    assert policy.run == replace(PROFILES["strict"].run, tokens=2_000_000, seconds=1800)
    assert policy.day == Limits(tool_calls=7, money=50 * DOLLAR)
    assert (policy.tool("search").attempts, policy.tool("other").attempts) == (3, 2)
    assert config.policy_of("", "ci") is policy
    assert config.policy_of("another") == replace(
        BALANCED, run=replace(BALANCED.run, tokens=2_000_000, seconds=1800), written_limits={"tokens", "seconds"}
    )


def test_the_command_line_wins_over_the_file(configure):
    options = Options(port=0, profile="observe", overrides={"policy": {"run": {"tokens": "5k", "dollars": 0.1}}})
    assert pickle.loads(pickle.dumps(options)) == options
    config = configure("port = 1\n" + SAMPLE, port=0, profile="observe", overrides=options.overrides)
    assert (config.port, config.policy.enforce) == (0, False)
    assert config.policy.run == replace(BALANCED.run, tokens=5000, money=DOLLAR // 10, seconds=1800)


@pytest.mark.parametrize(
    ("settings", "overrides", "written"),
    [
        ("policy.day.rounds = 9", {}, set()),
        ('policy.run = { rounds = 500, time = "4h" }', {}, {"rounds", "seconds"}),
        ('policy.profile = "strict"', {}, {"rounds", "tool_calls"}),
        ('policy.run.tokens = "none"', {"policy": {"run": {"dollars": 50}}}, {"tokens", "money"}),
    ],
)
def test_a_limit_that_was_written_down_is_no_default_whatever_its_value(configure, settings, overrides, written):
    policy = configure(settings, overrides=overrides).policy
    assert {limit for limit in Limits.__struct_fields__ if not policy.is_default(limit)} == written


def test_only_a_dollar_budget_that_the_operator_set_needs_a_price(configure):
    config = configure('policy.day.dollars = 5\nkeys.free.policy.day.dollars = "none"\n[keys.paid]')
    assert not configure().policy.needs_price
    assert config.policy_of("", "paid").needs_price
    assert not config.policy_of("", "free").needs_price


def test_a_tool_inherits_from_wider_patterns_and_a_keys_settings_win(configure):
    config = configure("""
        [policy.tools]
        web_search = { backup = "archive", attempts = 9 }
        "*" = { timeout = "1m", breaker.outages = 2 }
        "web_*" = { attempts = 4, breaker.scope = "key" }
        [keys.ci.policy.tools]
        "*" = { attempts = 1 }
    """)
    wide = ToolPolicy(timeout=60, breaker=BreakerPolicy(outages=2))
    web = replace(wide, attempts=4, breaker=BreakerPolicy(outages=2, scope="key"))
    assert config.policy.tool("shell") == wide
    assert config.policy.tool("web_fetch") == web
    assert config.policy.tool("web_search") == replace(web, attempts=9, backup="archive")
    assert config.policy_of("", "ci").tool("web_search") == replace(web, attempts=1, backup="archive")


def test_a_policy_with_every_field_changed_reads_back_from_its_own_spelling(configure):
    limits = Limits(1, 2, 3, 4, 0.5)
    tool = ToolPolicy(7, 0.25, 90.0, BreakerPolicy(0, 7200.0, 61.0, "key"), True, True, "spare", ("pid *",))
    policy = Policy(
        profile="strict", enforce=False, run=Limits(), session=limits, day=limits, month=limits, needs_price=True,
        tell_budget=True, contract="always", on_stop="error", terminal_tool="done", stop_word='"끝"', useless_streak=3,
        identical_calls=4, failures_running=6, judge=JudgePolicy("small", 2.0), signals_off=frozenset({"babble"}),
        opinion=OpinionPolicy(False, (("gpt-5.5", "mini"), ("*", "tiny")), "local", 3.0, True),
        tools=(("a.b", tool), ("*", ToolPolicy())), written_limits=frozenset(Limits.__struct_fields__),
        rescue=RescuePolicy((("gpt-*", "big"),), 3), plan_reserve=7.5, fold=False, stop_message="Sorry.\nAsk us.",
        user=PeriodLimits(limits, limits),
    )  # fmt: skip
    waiving = replace(policy, needs_price=False, waives_price=True)
    fields = Policy.__struct_fields__
    assert all(any(getattr(each, field) != getattr(BALANCED, field) for each in (policy, waiving)) for field in fields)
    for each in (policy, waiving):
        assert configure(f'upstreams.local.url = "http://127.0.0.1:1"\n{policy_as_toml(each)}').policy == each


def test_any_character_in_a_table_of_models_reads_back(configure):
    policy = configure('policy.rescue.model = { "🦙-*" = "🦙-large" }').policy
    assert configure(policy_as_toml(policy)).policy.rescue == policy.rescue


def test_a_pattern_for_an_argument_wins_over_the_tools_name_and_inherits_from_it(configure):
    policy = configure("""
        [policy.tools]
        bash = { attempts = 3 }
        "bash(kubectl *)" = { timeout = "1m" }
        "bash(kubectl wait *)" = { polling = true }
    """).policy
    waits, lists = (Call("", "bash", json.dumps({"command": text})) for text in ("kubectl wait pod/a", "ls"))
    assert policy.for_call(waits) == ToolPolicy(attempts=3, timeout=60, polling=True)
    assert policy.for_call(lists) == ToolPolicy(attempts=3)


@pytest.mark.parametrize(
    ("settings", "enabled"),
    [
        ("", True),
        ("enforce = false", False),
        *((f'profile = "{profile}"', False) for profile in ("observe", "steer", "strict")),
        ('profile = "observe"\nopinion.enabled = true', True),
        ("opinion.enabled = false", False),
    ],
)
def test_opinions_are_sought_only_where_they_can_change_something(configure, settings, enabled):
    assert configure(f"[policy]\n{settings}").policy.opinion.enabled is enabled


def test_the_model_for_an_opinion_can_depend_on_the_runs_own(configure):
    opinion = configure('[policy.opinion]\nmodel = { "gpt-*" = "small", "GPT-5.5" = "medium" }').policy.opinion
    assert [opinion.model_for(own) for own in ("gpt-4o", "gpt-5.5", "llama")] == ["small", "medium", "llama"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('opinion.upstream = "cheep"', "policy.opinion.upstream: there is no such entry"),
        ('opinion.upstream = "openai"', "has no API key"),
        ('opinion.model = { gpt-5.5 = "mini" }', "needs quotes"),
        ('tools."bash(ls *".polling = true', "at its end"),
    ],
)
def test_a_mistake_in_an_opinion_or_a_pattern_is_named(configure, settings, message):
    with pytest.raises(ConfigError, match=message):
        configure(f"[policy]\n{settings}")


def test_every_signal_of_the_first_release_can_be_turned_off(configure):
    names = ["loop", "attempts", "useless", "running", "timeout", "unmoved", "neighbours", "drift", "babble"]
    assert configure(f"policy.signals_off = {json.dumps(names)}").policy.signals_off == set(names)


def test_a_key_can_turn_off_the_judge(configure):
    config = configure("[policy.judge]\n[keys.ci.policy.judge]\nenabled = false")
    assert (config.policy.judge, config.policy_of("", "ci").judge) == (JudgePolicy(), None)


@pytest.mark.parametrize(
    ("setting", "field", "value"),
    [
        ('time = "1h30m"', "seconds", 5400),
        ('time = "1.5 Hours"', "seconds", 5400),
        ('time = "250ms"', "seconds", 0.25),
        ("time = 90", "seconds", 90),
        ('time = "Unlimited"', "seconds", None),
        ('rounds = "none"', "rounds", None),
        ("tokens = 2e6", "tokens", 2_000_000),
        ('tokens = "1.5M"', "tokens", 1_500_000),
        ("dollars = 0.07", "money", 700_000_000),
        ("dollars = 12345678.0000000001", "money", 12345678 * DOLLAR + 1),
        ('dollars = "$2.50"', "money", 25 * DOLLAR // 10),
    ],
)
def test_limits_are_read_exactly_as_people_type_them(configure, setting, field, value):
    assert getattr(configure(f"[policy.run]\n{setting}").policy.run, field) == value


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + SAMPLE,
        SAMPLE.replace("\n", "\r\n"),
        SAMPLE.replace("policy", "Policy").replace("tokens", "TOKENS").replace("strict", "Strict"),
        SAMPLE.replace(HASH, HASH.upper()).replace("30m", "30M").replace("tool_calls", "tool-calls"),
    ],
)
def test_a_file_means_the_same_however_it_was_saved(configure, saved):
    assert configure(saved) == configure(SAMPLE)


def test_paths_start_from_the_files_folder(configure, tmp_path):
    (tmp_path / "key").write_text("\ufeffsk-marker\r\n")
    config = configure('db = "a.db"\nretention = "none"\ndashboard.token_file = "t"\nupstreams.openai.key_file = "key"')
    assert (config.db, config.dashboard.token_file) == (str(tmp_path / "a.db"), tmp_path / "t")
    assert (config.upstream.key, config.retention) == ("sk-marker", math.inf)
    assert "marker" not in repr(config)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[keys.ci.policy.run]\ndollar = 5", 'keys.ci.policy.run.dollar: unknown setting; did you mean "dollars"?'),
        ("[keys.ci.run]\ndollars = 5", "keys.ci.run: unknown setting; did you mean keys.ci.policy.run?"),
        ('profile = "strict"', "did you mean policy.profile?"),
        ("[policy.run]\nport = 1", "policy.run.port: unknown setting; did you mean port, above the first [table]?"),
        ("[policy.run]\nzzz = 1", "choose from dollars, rounds, time, tokens, tool_calls"),
        ('policy.profile = "strcit"', 'policy.profile: unknown value "strcit"; did you mean "strict"?'),
        ('policy.signals_off = ["babel"]', 'did you mean "babble"?'),
        ("[prices.gpt-4.1]\ninput = 2", 'needs quotes: [prices."gpt-4.1"]'),
        ("[prices.mine]\ninput = 2", "prices.mine: needs input and output"),
        ("[prices.mine]\nmultipliers = 2", "prices.mine.multipliers: expected a table such as"),
        ("[prices.mine]\nmultipliers.fast = 0", "prices.mine.multipliers: expected a table such as"),
        ("policy.plan_reserve = 0.1", "policy.plan_reserve: expected a share below 100%"),
        ('policy.plan_reserve = "100%"', "policy.plan_reserve: expected a share below 100%"),
        ("policy.run.tokens = -1", "policy.run.tokens: expected a whole number"),
        ("policy.run.tokens = true", "expected a whole number"),
        ('policy.run.tokens = "1,500"', "expected a whole number"),
        ("policy.run.dollars = nan", "expected dollars"),
        ("policy.run.dollars = 1e999999", "expected dollars"),
        ('policy.run.time = "soon"', 'policy.run.time: expected a duration such as "90s"'),
        ("policy.run.time = 30m", "line 1"),
        ("retention = 30", "with its unit"),
        ("policy.run = 5", "write [policy.run]"),
        ("[[keys]]", "write [keys.NAME]"),
        ("port = 1\nPort = 2", "set twice"),
        ('db = "mysql://marker@host"', "postgresql://"),
        ('keys.a.sha256 = "sk-marker"', "not the key itself"),
        (f'keys.a.sha256 = "{HASH}"\nkeys.b.sha256 = "{HASH}"', "keys.b.sha256: is the same as that of keys.a"),
        ('keys.a.upstream = "opnai"', 'did you mean "openai"?'),
        ('upstream = "localhost:8000/v1"', "starts with http://"),
        ('upstream = "api.example.com"', "starts with http://"),
        ('upstream = "http://user:marker@host"', "cannot hold a user or a password"),
        ('upstream = "http://host/v1/chat/completions"', 'leave out "/chat/completions"'),
        ("[upstreams.mine]", "upstreams.mine: needs a URL"),
        ('upstreams.openai.key_env = "sk-marker"', "not the key itself"),
        ('upstreams.openai.key_env = "gsk_marker"', "is empty or not set"),
        ('upstreams.openai.key_env = "NO_SUCH_VARIABLE"', "$NO_SUCH_VARIABLE is empty or not set"),
        ('upstreams.openai.key_file = "absent"', "upstreams.openai.key_file: cannot be read"),
        ('webhook = "hooks.example.com/marker"', "webhook: expected a URL"),
        (SAMPLE.encode("utf-16"), "not UTF-8"),
        pytest.param("a = " + "[\n" * 100_000, "nested too deeply", id="deep"),
        pytest.param("a" + ".a" * 100_000 + " = 1", "line 1 is longer", id="long"),
    ],
)
def test_a_mistake_names_the_file_the_setting_and_a_remedy_but_no_secret(configure, tmp_path, text, message):
    with pytest.raises(ConfigError) as raised:
        configure(text)
    assert str(raised.value).startswith(f"{tmp_path / 'loopstop.toml'}: ")
    assert message in str(raised.value)
    assert "marker" not in str(raised.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (Options(upstream="ftp://host"), "^--upstream: expected a URL"),
        (Options(upstream="localhost"), "^--upstream: .*http://"),
        (Options(config=Path("absent.toml")), "^absent.toml: cannot be read"),
    ],
)
def test_a_mistake_on_the_command_line_names_the_option(options, message):
    with pytest.raises(ConfigError, match=message):
        load(options)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_the_examples_load(example):
    assert (load(Options(config=example)).upstream.url).startswith("http")


def test_the_example_of_the_defaults_sets_nothing():
    assert load(Options(config=ROOT / "config" / "loopstop.toml")) == load(Options())
    assert not any(tomllib.loads((ROOT / "config" / "loopstop.toml").read_text())["policy"].values())


def settings_in(shape):
    for name, inner in (shape.entry if isinstance(shape, Named) else shape).items():
        yield from [name] if callable(inner) else settings_in(inner)


def test_the_reference_has_every_setting():
    reference = (ROOT / "docs" / "configuration.md").read_text()
    assert [name for name in settings_in(schema.FILE) if f"{name}`" not in reference] == []


def test_a_damaged_file_either_loads_or_gets_a_message(configure):
    chance = random.Random(1)
    lines = [line for example in EXAMPLES for line in example.read_text().splitlines() if line[:1] not in ("", "#")]
    odd = [
        "-1",
        "0",
        "inf",
        "1e400",
        '""',
        '"none"',
        "[]",
        "[[]]",
        "{}",
        "true",
        "2027-01-01",
        '"~x/\\u0000"',
        '"http://["',
    ]
    refused = 0
    for _ in range(300):
        start = chance.randrange(len(lines))
        text = [
            f"{line.partition('=')[0]}= {chance.choice(odd)}" if "=" in line and chance.random() < 0.3 else line
            for line in lines[start : start + 5]
        ]
        try:
            configure("\n".join(text))
        except ConfigError:
            refused += 1
    assert 0 < refused < 300


def test_the_services_smaller_cache_gives_way_to_the_file(tmp_path):
    file = tmp_path / "loopstop.toml"
    file.write_text('cache = "64MB"')
    assert load(Options(cache_bytes=1000)).cache_bytes == 1000
    assert load(Options(config=file, cache_bytes=1000)).cache_bytes == 64 * 2**20
