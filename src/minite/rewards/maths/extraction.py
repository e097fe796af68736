"""Where the final answer of a text stands: in the last statement outside the thinking."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from minite.rewards.maths import sentences

MAX_ANSWER_CHARS = 2000
_MAX_GAP_CHARS = 120
_MAX_STATEMENTS = 40

_THOUGHT = re.compile(r"<(/?)think(?:ing)?>|\[(/?)THINK\]", re.I)
_END_OF_TURN = re.compile(r"<\|\w{1,30}\|>|</answer>", re.I)
_NEXT_TURN = re.compile(r"\n[#* ]{0,8}(?:Question|Problem|Q|Human|User)(?: \d+)?\**:")
_DISPLAY = re.compile(r"\\\[.{1,400}?\\\]|\$\$.{1,400}?\$\$|\\begin\{.{1,400}?\\end\{", re.S)
_BRACE = re.compile(r"\\\\|\\[{}]|(?P<box>\\(?:boxed|fbox|framebox)\s{0,9})?\{|\}")
_MARKER = re.compile(
    r"(?P<tag><answer>)"
    r"|(?P<bare_box>\\boxed\b(?!\s{0,9}\{))"
    r"|(?P<firm>answers?\*{0,2} ?:|^[#* ]{0,8}(?:final )?answers?\*{0,2} ?$"
    r"|\u7b54\u6848[:\uff1a\u662f\u4e3a]{1,2})"
    r"|(?P<soft>\b(?:the|my|our|final|correct) answers? (?:is|are|should be|must be)\b:?)"
    r"|(?P<hashes>(?<!#)####(?!#))",
    re.I | re.M,
)
_BULLET = re.compile(r"[ \t]*(?:[-*\u2022]|\(?(?:[a-h]|i{1,3})\)|\d[.)]) +")
_DENIED = re.compile(r"(?:\bnot|n't|\brather than|\binstead of)(?: be)?[\s$\\(\[]*\Z", re.I)
_WITHDRAWN = re.compile(
    r"[\s$\\)\].,?!*]*(?:(?:but|wait|hmm|oh|oops|actually)[\s,.!]+)*(?:no\s*[,.!:]"
    r"|(?:(?:that|this|which|it)(?:'s| is| was)|is|was) (?:wrong|incorrect|not (?:right|correct)))",
    re.I,
)
_CORRECTION = re.compile(
    r"\b(?:no|not|wait|actually|wrong|incorrect|mistake|error|oops|sorry|correction|instead"
    r"|rather|I mean|recheck|final)\b",
    re.I,
)
_CONCLUSION = re.compile(
    r"\b(?:so|thus|hence|therefore|then|gives?|giving|get|total)\b|\\implies|\\Rightarrow", re.I
)
_ADDITION = re.compile(
    r"\A\W*(?:or|and|alternatively|maybe|perhaps|possibly)\b|\b(?:also|another|the other)\b", re.I
)
_ASIDE = re.compile(
    r"(?:\b(?:(?:If|Had|Note)\b[^.\n]*\bwould|For (?:example|instance)|common mistake)\b[^.\n]*"
    r"|\A[\s$]*(?:\\approx|\u2248)[\s$]*)\Z"
)
_NAME = re.compile(r"(?<![\w\\^+-])([A-Za-z](?:_\w)?) ?= ?\Z")
_VALUE = r"-?(?:\d+(?:[.,/]\d+)*|\\d?frac\{\d+\}\{\d+\})"
_OR_AFTER = re.compile(
    r"[\s$\\)\],.(]*(?:text\{ ?)?(?:[Oo]r[\s}]+(?:maybe |perhaps |possibly )?"
    r"|(?:(?:[Bb]ut|[Oo]r|though) )?[Ii]t (?:could|might) (?:also )?be )[$\\( ]*?(?:\w ?= ?)?"
    rf"({_VALUE}|more|less|fewer)(?:\$|\\\))?(?:[.,;)?]?(?:\n|\Z)|[.,;)?] )"
)
# `2x = 4 or x = 2` is a step of the solution, and no hedge.
_STEP = re.compile(r"(?:[\w^]\w|[-+] ?\w|[\d)}]) ?= ?\Z")
_CHECK = re.compile(
    r"\b(?:(?:check|verify|confirm|test)(?:ing)?|of|for) (?:the |our |my |this )?\Z", re.I
)
_OR_BEFORE = re.compile(rf"(?<![\w^{{/.,])({_VALUE})(?:\$|\\\))? or [$\\( ]*(?:\w ?= ?)?\Z")


class _Statement(NamedTuple):
    start: int
    stop: int
    answer: str
    """Empty if the statement was cut off."""
    is_box: bool = False


def final_answer(text: str, num_parts: int = 1) -> str:
    """The completion's answer, or "" if it gives none. The label's `num_parts` may stand apart."""
    marks = list(_THOUGHT.finditer(text))
    if marks and not (marks[-1][1] or marks[-1][2]):
        return ""
    text = _own_turn(_on_one_line(text[marks[-1].end() :] if marks else text))
    stated = _stated(text, num_parts)
    return _unmarked(text) if stated is None else stated


def label_answer(label: str) -> str:
    """A label may be a worked solution. If it states no answer, it is one as a whole."""
    return _stated(_on_one_line(label), 1) or label


def _stated(text: str, num_parts: int) -> str | None:
    statements = _statements(text)
    if not statements:
        return None
    while len(statements) > 1 and _is_aside(text[statements[-2].stop : statements[-1].start]):
        statements.pop()
    last = statements[-1]
    if withdrawn := _WITHDRAWN.match(text[last.stop : last.stop + _MAX_GAP_CHARS]):
        return _unmarked(text[last.stop + withdrawn.end() :])
    if not last.answer:
        return ""
    parts = [last]
    for earlier in reversed(statements[:-1]):
        gap = text[earlier.stop : parts[-1].start]
        is_wanted = len({part.answer for part in parts}) < num_parts and "," not in last.answer
        if _CORRECTION.search(gap) or not earlier.answer:
            break
        if not (_joins(gap, earlier, parts[-1]) or is_wanted):
            break
        parts.append(earlier)
    parts.reverse()
    answers = [_named(text, part) if len(parts) > 1 else part.answer for part in parts]
    before = _OR_BEFORE.search(lead := _before(text, parts[0].start))
    if before and not _STEP.search(lead, 0, before.start()):
        answers.insert(0, before[1])
    if after := _OR_AFTER.match(text, last.stop):
        answers.append(after[1])
    is_choice = len(answers) > len(parts) or re.search(r"\bor\b", text[parts[0].stop : last.start])
    distinct = list(dict.fromkeys(answers))
    return (" or " if is_choice else ", ").join(answers if len(answers) == num_parts else distinct)


def _is_aside(gap: str) -> bool:
    """Whether the statement after `gap` only rounds the one before, or speaks of another case."""
    aside = _ASIDE.search(gap[-_MAX_GAP_CHARS:])
    return bool(aside) and not _CORRECTION.search(gap.replace("common mistake", ""))


def _joins(gap: str, first: _Statement, second: _Statement) -> bool:
    """Whether the statements on either side of `gap` are parts of one answer, or a hedge."""
    if len(gap) > _MAX_GAP_CHARS or _CONCLUSION.search(gap):
        return False
    if _ADDITION.search(gap) or (first.is_box == second.is_box and not sentences.has_words(gap)):
        return True
    # A list with numbers is one of steps.
    bullet = _BULLET.match(gap.rpartition("\n")[2])
    is_listed = bullet and not re.search(r"\d", bullet[0]) and gap.count("\n") <= 2
    is_one_sentence = not re.search(r"[.?!]\s|\n", gap)
    return first.is_box and second.is_box and bool(is_listed or is_one_sentence)


def _named(text: str, part: _Statement) -> str:
    name = _NAME.search(_before(text, part.start))
    return f"{name[1]} = {part.answer}" if name and "=" not in part.answer else part.answer


def _statements(text: str) -> list[_Statement]:
    """In their order. A marker counts only if no box stands in what it marks."""
    boxes = list(_boxes(text))[-_MAX_STATEMENTS:]
    found = [box for box in boxes if not _DENIED.search(_before(text, box.start))]
    for marker in list(_MARKER.finditer(text))[-_MAX_STATEMENTS:]:
        is_first = not any(one.start < marker.start() for one in found)
        statement = _marked(text, marker, is_first)
        if statement and not any(
            box.start < statement.stop and statement.start < box.stop for box in boxes
        ):
            found.append(statement)
    return sorted(found)


def _boxes(text: str) -> Iterator[_Statement]:
    """The outermost boxes. An empty one only speaks of boxes, and is no statement."""
    box, depth = None, 0
    for brace in _BRACE.finditer(text):
        if box is None:
            box, depth = (brace, 1) if brace["box"] else (None, 0)
        elif brace[0] == "}":
            depth -= 1
            if depth == 0:
                content = text[box.end() : brace.start()].strip()
                if content:
                    fits = len(content) <= MAX_ANSWER_CHARS
                    yield _Statement(box.start(), brace.end(), content if fits else "", True)
                box = None
        elif brace["box"] or brace[0] == "{":
            depth += 1
    if box:
        yield _Statement(box.start(), len(text), "", True)


def _marked(text: str, marker: re.Match[str], is_first: bool) -> _Statement | None:
    rest = text[marker.end() : marker.end() + MAX_ANSWER_CHARS]
    if marker["tag"]:
        content, closing, _ = rest.replace("</ANSWER>", "</answer>").partition("</answer>")
        if "<answer>" in content.lower():
            return None
        stop = marker.end() + len(content) + len(closing)
        answer = (
            (_stated(content, 1) or _unmarked(_listed(content.strip()), True)) if closing else ""
        )
        return _Statement(marker.start(), stop, answer)
    if _CHECK.search(_before(text, marker.start())):
        return None
    body = re.sub(r"\A(?:[\s:]|\*\*)+", "", _END_OF_TURN.split(rest)[0])
    start = marker.end() + rest.find(body)
    listed = _listed(body)
    sentence = sentences.first_sentence(listed)
    stop = start + (len(sentence) if listed == body else len(body.partition("\n\n")[0]))
    line, _, further = body.partition("\n")
    if marker["hashes"] and sentences.has_words(line) and further.strip():
        return None  # A heading.
    if sentences.has_words(sentence):
        count = len(sentences.results(sentence))
        opens = sentences.opens_with_result(sentence)
        # Talk about the answer does not replace one that was given, and neither does a lead-in.
        is_clear = opens and sentence.count(" ") < 2 if marker["soft"] else opens or count == 1
        if not is_clear and (not is_first or (not count and sentences.results(further))):
            return None
    if marker["soft"] or marker["hashes"]:
        sentence = sentence.removesuffix("!")
    return _Statement(marker.start(), stop, sentences.result(sentence, opens_with_it=True))


def _listed(text: str) -> str:
    """Lines at the start that are each a part of the answer, as one line."""
    lines = text.split("\n")
    items = []
    for line in lines:
        bullet = _BULLET.match(line)
        item = line[bullet.end() if bullet else 0 :].strip().rstrip(",.")
        if (
            not item
            or sentences.has_words(item)
            or not (bullet or re.match(r"\W*\w+ ?=[^=]+\Z", item))
        ):
            break
        items.append(item)
    return "\n".join([", ".join(items), *lines[len(items) :]]) if len(items) > 1 else text


def _unmarked(text: str, is_tagged: bool = False) -> str:
    text = _END_OF_TURN.sub("", text[-MAX_ANSWER_CHARS:]).strip()
    if not sentences.has_words(text) and (is_tagged or "\n" not in text):
        return sentences.result(text)
    opening = sentences.first_sentence(text)
    if is_tagged and sentences.opens_with_result(opening) and opening == text.rstrip("."):
        return sentences.result(opening, opens_with_it=True)
    return sentences.last_result(text) or text


def _own_turn(text: str) -> str:
    """A base model that has answered may go on to make up the next question."""
    first = min((s.stop for s in _statements(text) if s.answer), default=len(text))
    turn = _NEXT_TURN.search(text, first)
    return text[: turn.start()] if turn else text


def _on_one_line(text: str) -> str:
    return _DISPLAY.sub(lambda display: display[0].replace("\n", " "), text.replace("\r\n", "\n"))


def _before(text: str, position: int) -> str:
    return text[max(0, position - 40) : position]
