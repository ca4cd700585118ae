"""Guesses from the text of an answer or a command."""

import re
import unicodedata
from functools import cache
from typing import AnyStr

from crewwatch.core.model.statuses import Closing


@cache
def _compiled(pattern: AnyStr) -> re.Pattern[AnyStr]:
    return re.compile(pattern)


# The last answer of a job

_END_OF_AN_ANSWER = 600
_MARKUP = r"^[\W\d_]*|[*_`#]"
_CALL_AS_TEXT = (
    r"(?:</(?:\w+:)?(?:invoke|function_calls?|function|tool_calls?|tool_use|tool_code|parameter)>"
    r"|<\|[\w▁]*call[\w▁]*\|>)$"
)
_CALL_AS_JSON = (
    r'(?:^|\n|\[TOOL_CALLS\]) *+\[?\{\s*(?:"type":\s*"\w+",\s*)?"(?:name|tool|tool_name|function)":\s*"[\w.-]+",'
    r'\s*"(?:arguments|parameters|input|args)":\s*["{]'
)
_LIST_ITEM = r"\s*(?:[-*•]|\d+[.)]) "
_BETWEEN_SENTENCES = r"(?<=[.!?])\s+|(?<=。)(?=.)"
_BETWEEN_CLAUSES = r"; |\s[\u2013\u2014-]\s"
# These are for the last sentence, in lower case.
_LEAD_IN = r"(?:(?:now|next|first|then|so|ok(?:ay)?|good|great|alright|meanwhile)\b[,!]? )*"
# With one of these, "running the tests" is the subject of a statement.
_VERBS = r"(?:is|are|was|were|will|would|should|can|does|did|\w+ed|pass(?:es)?|(?:work|show|give|take|confirm|return)s)"
_MORE_WORK = (
    _LEAD_IN + r"(?:(?:let me|let's|let us|i'll|i will|i'm going to|i am going to|i'm about to|i need to|we'll)"
    r" (?!know|not|never|stop|leave|keep|be\b|note|flag|skip|remember|call (?:it|this))"
    r"|(?:i'm |i am )?(?:now |still )?(?:proceeding|moving (?:on|to)|continuing(?: with| to the|\W*$)"
    r"|waiting (?:for|on))(?!\w))"
    r"|(?:now|next),? (?!(?:every|no|some|any)thing)\w+ing\b|next(?: step| up)?(?: is)?:|time to \w"
    r"|now (?:for|on ?to|to|add|create|run|write|fix|implement|verify|check) "
    r"|(?:activating|invoking|launching|starting|running|writing|checking) (?:the |an? |test |/)"
    r"(?!.*\b" + _VERBS + r"\b)"
    r"|(?:jetzt|nun|als nächstes) (?:\w+ )?ich\b|ich werde\b|lass mich (?!wissen)"
    r"|(?:maintenant,? )?je vais\b|(?:ahora,? )?voy a\b|(?:agora,? )?(?:eu )?vou\b|(?:ora|adesso) (?:procedo|passo)\b"
    r"|(?:теперь|сейчас|далее) я\b|(?:现在|接下来|下面)?,?(?:让我(?!知道)|我将|我来)"
    r"|(?:次に|これから|続いて).*ます。?$"
)
# It offers, or waits for the reader: the job itself is over.
_UP_TO_THE_READER = r"\b(?:you|your|if|once|unless|whenever|tomorrow|next (?:time|run)|instructions?)\b|\?"
_GIVES_UP = (
    r"\bi(?:'m| am| was)? (?:unable to|not able to|wasn't able to|could not|couldn't|cannot|can't)"
    r" (?:complete|finish|proceed|continue|do (?:this|that|the))\b"
)
_WORK_LEFT = r"(?m)^(?:#+ |\*\*)(?:\W+ )?remaining (?:work|tasks|steps)\b(?!.*\bnone\b)"
_CLAIMS_CHANGE = (
    r"(?:\bi(?:'ve| have)?|\b(?:has|have) been|^\W*) ?(?:successfully )?(?:saved|written|wrote|created|committed)\b"
    r"[^\n]{0,80}?[\w-]+\.[a-z]{2,4}\b"
)


def closing_of(answer: str) -> Closing:
    """What the wording of a last answer suggests. Punctuation and markup hold in any language, and phrases in a few."""
    text = _with_plain_marks(answer[-_END_OF_AN_ANSWER:]).rstrip().removesuffix("```").rstrip()
    if _compiled(_CALL_AS_TEXT).search(text) or (text.endswith(("}", "]")) and _compiled(_CALL_AS_JSON).search(answer)):
        return Closing.CALL_AS_TEXT
    text = text.lower()
    if _announces_more(text.rpartition("\n")[2]) or _compiled(_WORK_LEFT).search(text):
        return Closing.MORE_WORK
    start = _with_plain_marks(answer[:_END_OF_AN_ANSWER]).lower()
    if _compiled(_GIVES_UP).search(start.partition("\n")[0]):
        return Closing.GIVES_UP
    return Closing.CLAIMS_CHANGE if _compiled(_CLAIMS_CHANGE).search(start) else Closing.PLAIN


def _with_plain_marks(text: str) -> str:
    """Wide punctuation and typographic apostrophes become their ASCII forms."""
    return unicodedata.normalize("NFKC", text).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")


def _announces_more(last_line: str) -> bool:
    # An item of a list is part of a summary, or advice for the reader.
    if _compiled(_LIST_ITEM).match(last_line):
        return False
    line = _compiled(_MARKUP).sub("", last_line).rstrip()
    if line.endswith(":"):
        return True
    sentence = _compiled(_BETWEEN_SENTENCES).split(line)[-1]
    if _compiled(_UP_TO_THE_READER).search(sentence):
        return False
    return any(map(_compiled(_MORE_WORK).match, _compiled(_BETWEEN_CLAUSES).split(sentence)))


# What a shell command does

_START_OF_A_COMMAND = 1000
_REDIRECTION = rb"(?<![-=<>\d&])>>?(?![>=&]) ?(?:\\*\")?(?!/dev/|/tmp/)[\w./~$]"
_WRITING_PROGRAM = (
    rb"(?:[\"';&|(]|\\n) ?(?:tee|touch|mv|cp|rm|sed -i|git (?:-C \S+ )?(?:commit|push|apply|merge|tag)"
    rb"|gh (?:pr|issue|release) (?:create|comment|review|edit|merge|close))(?![\w-])"
)


def changes_files(command: bytes) -> bool:
    """Whether a shell command plainly writes a file, commits or publishes. Any other may still do so."""
    start = command[:_START_OF_A_COMMAND]
    return bool(_compiled(_WRITING_PROGRAM).search(start) or (b">" in start and _compiled(_REDIRECTION).search(start)))
