"""Every pattern that reads free text, on real examples and on near misses. The labels are model-labelled."""

import json
import re

import pytest

from crewwatch.core import patterns
from crewwatch.core.model.diagnosis import ErrorKind as Kind
from crewwatch.core.model.statuses import Closing
from crewwatch.core.patterns import changes_files, closing_of, hides_exit_code, only_probes
from crewwatch.core.units import epoch, iso
from crewwatch.sources.io.errors import diagnosis_of
from crewwatch.sources.pi_crew.errors import error_kind

NOON = epoch("2026-05-11T12:00:00Z")


def body(code, message):
    return f'{{"type":"error","error":{{"type":"{code}","message":"{message}"}},"request_id":"req_1"}}'


# From transcripts of Claude Code, Codex, pi and pi-crew.
REAL_ERRORS = [
    ("API Error: 500 Internal server error. This is a server-side issue, usually temporary", Kind.OUTAGE, 500),
    (f"API Error: 529 {body('overloaded_error', 'Overloaded')}", Kind.OVERLOADED, 529),
    (body("overloaded_error", "Overloaded"), Kind.OVERLOADED, None),
    ("API Error: Repeated 529 Overloaded errors. The API is at capacity", Kind.OVERLOADED, None),
    ("Selected model is at capacity. Please try a different model.", Kind.OVERLOADED, None),
    ("API Error: The socket connection was closed unexpectedly. For more information, pass `x`", Kind.NETWORK, None),
    ("WebSocket error", Kind.NETWORK, None),
    ("terminated", Kind.NETWORK, None),
    ("Request timed out.", Kind.NETWORK, None),
    (
        "429 " + body("rate_limit_error", "This request would exceed your organization's rate limit"),
        Kind.RATE_LIMIT,
        429,
    ),
    ("429 " + body("rate_limit_error", "usage limit exceeded, 5-hour usage limit reached"), Kind.USAGE_LIMIT, 429),
    ("Model returned only retryable errors and no output: 429: {", Kind.RATE_LIMIT, 429),
    ("You've hit your 5-hour limit · resets 5:04pm (UTC)", Kind.USAGE_LIMIT, None),
    ("You're out of extra usage · resets 3pm (UTC)", Kind.USAGE_LIMIT, None),
    ("You've hit your usage limit. Visit https://example.com/ to purchase more credits", Kind.USAGE_LIMIT, None),
    (f"401 {body('authentication_error', 'invalid x-api-key')}", Kind.LOGIN, 401),
    ("Please run /login · API Error: 401 The socket connection was closed unexpectedly.", Kind.LOGIN, 401),
    (f"API Error: 401 {body('authentication_error', 'OAuth token has expired.')} · Please run /login", Kind.LOGIN, 401),
    ("unexpected status 401 Unauthorized: Incorrect API key provided, url: http://h:80/v1/responses", Kind.LOGIN, 401),
    ("API Error: 400 Either x-portkey-config or x-portkey-provider header is required", Kind.BAD_REQUEST, 400),
    ("400 " + body("invalid_request_error", "messages.236: `tool_use` ids were found"), Kind.BAD_REQUEST, 400),
    ("Codex ran out of room in the model's context window. Start a new thread", Kind.TOO_LONG, None),
    ("Request was aborted.", Kind.ABORTED, None),
]
# Written for this table, in the forms that providers and programs use.
OTHER_ERRORS = [
    ("400 prompt is too long: 250000 tokens > 200000 maximum", Kind.TOO_LONG, 400),
    ("The input token count (1196265) exceeds the maximum number of tokens allowed", Kind.TOO_LONG, None),
    ("413 status code (no body)", Kind.TOO_LONG, 413),
    ("400 " + body("invalid_request_error", "Your credit balance is too low"), Kind.CREDIT, 400),
    ('429 {"error":{"code":"insufficient_quota","message":"You exceeded your current quota"}}', Kind.CREDIT, 429),
    ('{"error":{"code":429,"status":"RESOURCE_EXHAUSTED","message":"Quota exceeded"}}', Kind.USAGE_LIMIT, 429),
    ("404 " + body("not_found_error", "model: claude-nope"), Kind.UNKNOWN_MODEL, 404),
    ("The model `gpt-9` does not exist", Kind.UNKNOWN_MODEL, None),
    ("400 Content blocked by guardrail", Kind.BLOCKED, 400),
    ("403 Request not allowed", Kind.FORBIDDEN, 403),
    ("Not logged in · Please run /login", Kind.LOGIN, None),
    ("Rate limit reached, slow down", Kind.RATE_LIMIT, None),
    ("upstream said Bad Gateway", Kind.OUTAGE, None),
    ("connect ECONNREFUSED 127.0.0.1:443", Kind.NETWORK, None),
    ("ENOSPC: no space left on device, write", Kind.DISK, None),
    ("FATAL ERROR: JavaScript heap out of memory", Kind.MEMORY, None),
    ("accept: Too many open files", Kind.OPEN_FILES, None),
    ("mkdir: Permission denied", Kind.PERMISSION, None),
    ("spawn pi ENOENT", Kind.NOT_FOUND, None),
    ("sh: pi: command not found", Kind.NOT_FOUND, None),
    ("the worker timed out", Kind.TIMEOUT, None),
    ("it reached its limit of 3 turns", Kind.TURN_LIMIT, None),
    ("Token budget exceeded", Kind.BUDGET, None),
    ("Segmentation fault", Kind.CRASH, None),
    ("Command failed: make all", Kind.COMMAND, None),
]
NEAR_MISSES = [
    ("write failed: disk quota exceeded", Kind.DISK, None),
    ("quota exceeded while trying to write", Kind.DISK, None),
    ("failed after 401 ms", Kind.UNKNOWN, None),
    ("Error: 402 tests failed", Kind.UNKNOWN, None),
    ("500 files were skipped", Kind.UNKNOWN, None),
    ("a syntax error at line 429", Kind.UNKNOWN, None),
    ("nothing listens on localhost:401", Kind.UNKNOWN, None),
    ("cannot parse src/billing/unauthorized.ts", Kind.UNKNOWN, None),
    ("cannot open https://shop.example/login", Kind.UNKNOWN, None),
    ("rate_limit.py has a syntax error", Kind.UNKNOWN, None),
    ("the billing module has no tests", Kind.UNKNOWN, None),
    ("the quota column is missing", Kind.UNKNOWN, None),
    ("EVERYTHING is broken", Kind.UNKNOWN, None),
    ("400 Input should be a list [input_value='raise the usage limit']", Kind.BAD_REQUEST, 400),
    ("400 the rate limit docs are not a valid image", Kind.BAD_REQUEST, 400),
    ("500 upstream authentication failed", Kind.OUTAGE, 500),
    ("503 no space left on device", Kind.OUTAGE, 503),
]


@pytest.mark.parametrize(("error", "kind", "status"), [*REAL_ERRORS, *OTHER_ERRORS, *NEAR_MISSES])
def test_the_kind_and_status_of_an_error(error, kind, status):
    found = diagnosis_of(error, NOON)
    assert (found.kind, found.http_status) == (kind, status)


@pytest.mark.parametrize("kind", patterns._WORDS)
def test_the_words_of_every_kind_have_an_example(kind):
    examples = [error.lower() for error, its_kind, _ in (*REAL_ERRORS, *OTHER_ERRORS) if its_kind is kind]
    assert any(re.search(patterns._WORDS[kind], error) for error in examples)


def test_the_agents_own_code_and_status_outrank_the_words():
    assert diagnosis_of("401 usage limit", NOON, Kind.TOO_LONG).kind is Kind.TOO_LONG
    assert diagnosis_of("401 unauthorized", NOON, http_status=503).kind is Kind.OUTAGE
    assert diagnosis_of("You've hit your limit", NOON, Kind.RATE_LIMIT).kind is Kind.USAGE_LIMIT
    assert error_kind("it timed out", "edquot") is Kind.DISK
    assert error_kind("Child Pi worker became unresponsive and was terminated. Stderr: rate limit") is Kind.TIMEOUT


@pytest.mark.parametrize(
    ("error", "code"),
    [
        ("You've hit your 5-hour limit", "5-hour"),
        ("429 would exceed the rate limit of 10,000 input tokens per minute", "tokens per minute"),
        ("it reached its limit of 3 turns", "3 turns"),
        ("spawn pi ENOENT", "ENOENT"),
        ("the weekly report failed", ""),
        ("ESECRET was refused", ""),
    ],
)
def test_a_code_comes_only_from_a_fixed_list(error, code):
    assert diagnosis_of(error, NOON).code == code


@pytest.mark.parametrize(
    ("words", "resets"),
    [
        ("resets at 2026-05-11T20:00:00Z (2056)", "2026-05-11T20:00"),
        ("resets 5:04pm (UTC)", "2026-05-11T17:04"),
        ("resets 12am (UTC)", "2026-05-12T00:00"),
        ("resets 3pm (Asia/Tokyo)", "2026-05-12T06:00"),
        ("Try again in ~90 min.", "2026-05-11T13:30"),
        ("try again in 1 day 2 hours 3 minutes", "2026-05-12T14:03"),
        ("try again in 20ms", None),
        ("resets 3pm (No/Where)", None),
        ("resets 3pm (/etc)", None),
        ("resets at 2026-13-45T20:00:00Z", None),
    ],
)
def test_when_a_limit_resets(words, resets):
    resets_at = diagnosis_of(f"usage limit reached, {words}", NOON).resets_at
    assert (resets_at and iso(resets_at)[:16]) == resets


@pytest.mark.parametrize(
    ("reason", "is_automatic"),
    [
        ("Run timed out", True),
        ("budget exceeded", True),
        ("Run cancelled by user request. (caller_cancelled)", False),
        ("cancelled to fix src/budget/timeout.ts", False),
    ],
)
def test_a_cancel_by_a_limit(reason, is_automatic):
    assert patterns.sounds_automatic(reason) is is_automatic


def test_a_signature_drops_numbers_and_ids_and_keeps_the_status():
    assert patterns.signature("429 after 31 ms, id 0ce4fc8b45") == patterns.signature("429 after 7 ms, id 83ba226fc2")
    assert patterns.signature("429 after 31 ms") != patterns.signature("500 after 31 ms")


def test_a_huge_error_is_read_only_at_its_start():
    assert diagnosis_of("a/" * 500_000 + " rate limit", NOON).kind is Kind.UNKNOWN


LONG = "".join(f"test_{name} PASSED\n" for name in "abcdefghijklmnopqrstuvwxyz" * 4)


def written(text):
    return json.dumps([{"type": "text", "text": text}]).encode()


def digest(text):
    return patterns.result_digest(written(text))


def failure(text):
    return patterns.failure_digest(written(text))


@pytest.mark.parametrize("before", ["", LONG])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("1 failed in 9.87s", "1 failed in 10.02s"),
        ("real\t0m1.204s", "real\t0m11.9s"),
        ("Done in 950 ms", "Done in 1204 ms"),
        ("2026-01-02T03:04:05.678Z down", "2026-01-02T13:14:15.1Z down"),
        ("[09:59:59] down", "[10:00:01] down"),
        ('{"duration_ms": 12}', '{"duration_ms": 345}'),
    ],
)
def test_times_are_ignored(before, first, second):
    assert digest(before + first) == digest(before + second)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Chunk 3fa9c1", "Chunk 07be2d"),
        ("<Basket at 0x7f3a>", "<Basket at 0x7fb0>"),
        ("request_id: qx", "request_id: z"),
        ("10:02:03 proxy[4100]: upstream refused", "10:02:25 proxy[4107]: upstream refused"),
        ("listening on 127.0.0.1:41233", "listening on 127.0.0.1:5001"),
        ("started pid 57", "started pid 112"),
        ("-rw-r--r-- 1 dev dev  9911 Jan  1 02:31 app.log", "-rw-r--r-- 1 dev dev 10240 Jan  1 02:32 app.log"),
        ("12K\tbuild", "1.4M\tbuild"),
        ("a.py\nb.py\nc.py", "c.py\na.py\nb.py"),
    ],
)
def test_ids_sizes_and_the_order_of_lines_are_ignored(first, second):
    assert digest(first) == digest(second)


@pytest.mark.parametrize("before", ["", LONG])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("3 failed in 1s", "2 failed in 1s"),
        ("45% done", "46% done"),
        ("a.py:3:9", "a.py:4:9"),
        ("1200 rows", "1300 rows"),
        ("1200/5000", "1300/5000"),
        ("closed #1200", "closed #1201"),
        ("7", "8"),
    ],
)
def test_other_numbers_are_news(before, first, second):
    assert digest(before + first) != digest(before + second)


def test_only_a_real_pause_is_sleeping():
    assert all(map(patterns.sleeps, [b"sleep 20; ci status", b"cd shop\\nsleep 1m", b"make && sleep 5"]))
    assert not any(map(patterns.sleeps, [b"sleep 1; make", b"sleep 0.5", b"grep sleep *.py", b"asleep 20"]))


@pytest.mark.parametrize("before", ["", LONG, LONG * 10])
@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ("worker 57 could not bind to 81", "worker 112 could not bind to 82", True),
        ("request 7 failed", "request 8 failed", True),
        (
            "basket.py:41: KeyError\n1 failed, 41 passed in 3.1s",
            "basket.py:44: KeyError\n1 failed, 41 passed in 3.9s",
            True,
        ),
        ("FAILED a\nFAILED b\n2 failed", "FAILED b\nFAILED a\n2 failed", True),
        ("3 failed, 39 passed", "2 failed, 40 passed", False),
        ("1 failed, 5 passed", "1 failed, 6 passed", False),
        ("\x1b[31m3 failed\x1b[0m", "\x1b[31m2 failed\x1b[0m", False),
        ("Found 12 errors in 3 files", "Found 11 errors in 3 files", False),
        ("FAILED (failures=4)", "FAILED (failures=3)", False),
        ("KeyError: 'vat'", "KeyError: 'net'", False),
    ],
)
def test_a_failure_is_the_same_unless_its_words_or_counts_change(before, first, second, is_same):
    assert (failure(before + first) == failure(before + second)) is is_same


def test_an_exit_code_alone_is_no_failure_to_compare():
    assert (failure("Exit code 1"), failure("(no output)\n\nCommand exited with code 1")) == (0, 0)
    assert failure("Exit code 1\nno such table") != 0


@pytest.mark.parametrize(
    ("result", "is_error"),
    [
        ("spawn /bin/bash EMFILE", True),
        ("cat: shop/part.py: Input/output error", True),
        ("Could not find the exact text in shop/rates.py.", True),
        ("Segmentation fault", True),
        ("KeyError: 'vat'", True),
        ("1 failed, 41 passed", True),
        (f"Already up to date\n\n[ERR_PNPM_IGNORED_BUILDS] Ignored build scripts\n{LONG}", True),
        (f"{LONG}      Tests  2 failed | 9 passed (11)", True),
        ("12 passed, 0 failed", False),
        ("test result: ok. 3 passed; 0 failed; 0 ignored", False),
        ("Tests run: 4, Failures: 0, Errors: 0", False),
        ("Compiled with no errors", False),
        ("Successfully replaced text in src/errors/x.py.", False),
        ("Wrote 12 bytes to error.py", False),
        ("errors\nfailover\nerror_handler", False),
        ("EXAMPLE", False),
        (f"# We cannot fail here\n{LONG}", False),
    ],
)
def test_whether_a_result_is_an_error(result, is_error):
    assert patterns.reads_as_error(written(result)) is is_error


@pytest.mark.parametrize(
    ("closing", "answer"),
    [
        (Closing.MORE_WORK, "The list is ready.\n\n**Next Step**: Invoke `/red` to activate the first test.\n```"),
        (Closing.MORE_WORK, "📋 Test List Phase Complete. Proceeding to Red phase with the first test."),
        (Closing.MORE_WORK, "That needs an entry point. Let me add a `bin` entry to package.json to be safe."),
        (Closing.MORE_WORK, "All green \N{EM DASH} now I\N{RIGHT SINGLE QUOTATION MARK}ll commit."),
        (Closing.MORE_WORK, "Waiting for the build to finish."),
        (Closing.MORE_WORK, "Activating test #1."),
        (Closing.MORE_WORK, "Ten of them pass.\n\n### Remaining Work (6 tests):\nThe discounts."),
        (Closing.MORE_WORK, "Die Liste steht. Jetzt starte ich die Tests."),
        (Closing.MORE_WORK, "测试如下\N{FULLWIDTH COLON}"),
        (Closing.PLAIN, "All 12 tests pass. Let me know if you want more."),
        (Closing.PLAIN, "Done. I'll leave the old endpoint in place."),
        (Closing.PLAIN, "Shall I go on? I can push it."),
        (Closing.PLAIN, "Now everything builds."),
        (Closing.PLAIN, "Running the tests confirms the fix."),
        (Closing.PLAIN, "I'll check again on the next run."),
        (Closing.PLAIN, "Next steps:\n- Merge the branch\n- Next: deploy it"),
        (Closing.PLAIN, "Let me sum up.\n\nThe parser is fixed."),
        (Closing.PLAIN, "## Remaining work: none"),
        (Closing.PLAIN, '{"name": "shop", "bugs": 2}'),
        (Closing.PLAIN, "The model had written `</invoke>` as text, which is now handled."),
        (Closing.PLAIN, ""),
        pytest.param(Closing.PLAIN, "\n" * 10**6 + "}", id="a million blank lines"),
        (Closing.CALL_AS_TEXT, "  });</parameter>\n</invoke>"),
        (Closing.CALL_AS_TEXT, '<tool_call>\n{"name": "bash"}\n</tool_call>'),
        (Closing.CALL_AS_TEXT, '```json\n{"name": "write", "arguments": {"path": "a.md"}}\n```'),
        (Closing.GIVES_UP, "I was unable to complete the task, because the token is missing."),
        (Closing.PLAIN, "I couldn't find any bugs."),
        (Closing.CLAIMS_CHANGE, "The report has been saved to `logs/weather.md`."),
        (Closing.PLAIN, "The bug is that nothing gets saved."),
    ],
)
def test_what_the_wording_of_an_answer_suggests(closing, answer):
    assert closing_of(answer) is closing


@pytest.mark.parametrize(
    ("changes", "command"),
    [
        (True, "echo DONE > done.txt"),
        (True, 'cat >> "notes.md" <<EOF'),
        (True, "git add -A && git commit -m 'Fix'"),
        (True, "make | tee build.log"),
        (True, "gh pr create --fill"),
        (False, "make test 2>&1 | tail"),
        (False, "make > /dev/null"),
        (False, "git log --oneline; git merge-base a b"),
        (False, "node -e 'x => x.y'"),
        (False, "grep -rn touch src"),
    ],
)
def test_which_commands_plainly_change_something(changes, command):
    assert changes_files(json.dumps({"command": command}).encode()) is changes


@pytest.mark.parametrize(
    ("hides", "command"),
    [
        (True, "make test 2>&1 | tail"),
        (True, "cat notes | head; pytest | grep error"),
        (True, "ls && make || true"),
        (False, "make test"),
        (False, "grep -rn error src | head"),
        (False, "cd shop && cat build.log | tail -20"),
        (False, "rg 'error|failed' src"),
        (False, "git --no-pager log --oneline | head"),
        (False, "docker compose logs web | tail"),
    ],
)
def test_which_pipelines_hide_a_failure(hides, command):
    assert hides_exit_code(json.dumps({"command": command}).encode()) is hides


@pytest.mark.parametrize(
    ("probes", "command"),
    [
        (True, "ls inbox"),
        (True, "grep -c TODO notes.md"),
        (True, "[ -e done ]"),
        (False, "ls inbox && make"),
        (False, "lsblk -f"),
        (False, "pytest test x"),
    ],
)
def test_which_commands_only_look_for_something(probes, command):
    assert only_probes(command.encode()) is probes
    assert only_probes(json.dumps({"command": command}).encode()) is probes
