"""Reading tool calls out of a model's text."""

import random

import pytest

from minite.rollout.tool_calls import ToolCall, Turn, parse_turn

CALL = '{"name": "add", "arguments": {"a": 1}}'
ADD = ToolCall("add", {"a": 1})


@pytest.mark.parametrize(
    ("text", "turn"),
    [
        (" plain\n", Turn(" plain\n")),
        (f"So:\n<tool_call>\n{CALL}\n</tool_call>", Turn("So:", "", (ADD,))),
        (f"<tool_call>{CALL}</tool_call>\n<tool_call>{CALL}", Turn("", "", (ADD, ADD))),
        (f"<tool_call>[{CALL}, {CALL}]</tool_call>", Turn("", "", (ADD, ADD))),
        ('{"name": "add", "parameters": {"a": 1}}', Turn("", "", (ADD,))),
        ('<tool_call>{"name": "add", "arguments": "{\\"a\\": 1}"}', Turn("", "", (ADD,))),
        (f" [{CALL}, {CALL}]", Turn("", "", (ADD, ADD))),
        ('{"name": "Ada"}', Turn('{"name": "Ada"}')),
        (f"[{CALL}, 1]", Turn(f"[{CALL}, 1]")),
        (f"<think>\n<tool_call>{CALL}</think>\n\nNo.", Turn("No.", f"<tool_call>{CALL}")),
        (
            '<tool_call>{"name": "say", "arguments": {"a": "</tool_call>\n"}}</tool_call>',
            Turn("", "", (ToolCall("say", {"a": "</tool_call>\n"}),)),
        ),
    ],
)
def test_turns_are_read(text, turn):
    assert parse_turn(text) == turn


@pytest.mark.parametrize(
    "body",
    ["", "{", "[]", "3", '{"name": 1}', '{"name": "f", "arguments": [1]}', "[" * 10**5],
    ids=lambda body: body[:20],
)
def test_a_malformed_call_stays_text_and_spares_the_next(body):
    broken = f"<tool_call>{body}</tool_call>"
    turn = parse_turn(f"{broken}<tool_call>{CALL}</tool_call>")
    assert "malformed" in turn.calls[0].error and turn.calls[1:] == (ADD,)
    assert turn.message() == {
        "role": "assistant",
        "content": broken,
        "tool_calls": [{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}],
    }


def test_no_mixture_of_markup_raises_or_invents_a_call():
    parts = ["<tool_call>", "</tool_call>", "<think>", "</think>", CALL, *'{}[]", \n1']
    draw = random.Random(0)
    for _ in range(2000):
        text = "".join(draw.choices(parts, k=draw.randrange(8)))
        assert [c for c in parse_turn(text).calls if not c.error].count(ADD) <= text.count(CALL)
        assert not parse_turn(text, has_tools=False).calls
