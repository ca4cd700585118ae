import json

import pytest

from crewwatch.core.answer_patterns import changes_files, closing_of
from crewwatch.core.model.statuses import Closing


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
