"""Properties of the answer's extraction. MINITE_FUZZ_EXAMPLES=N tries so many fresh cases."""

import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from minite.rewards.answers import spellings
from minite.rewards.maths.extraction import final_answer
from minite.rewards.maths.spelling import bracketed, parts, respell
from minite.rewards.maths.units import split_unit

FUZZ = int(os.environ.get("MINITE_FUZZ_EXAMPLES", 0))
seeded = settings(
    max_examples=FUZZ or 100,
    derandomize=not FUZZ,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
PIECES = [
    *"{}()[]$\\,.;:=*^_%-/!?&\n 0179xeB°√²½",
    *[
        r"\boxed{",
        r"\boxed",
        r"\text{",
        r"\frac",
        r"\{",
        r"\}",
        r"\[",
        r"\]",
        r"$$",
        r"**",
        r"\pm",
        r"\overline{3}",
        r"\begin{pmatrix}",
    ],
    *[
        r"\end{pmatrix}",
        r"\\",
        r"<think>",
        r"</think>",
        r"<answer>",
        r"</answer>",
        r"Answer:",
        r"####",
        r"1,000",
        r"cm",
    ],
    *(" the answer is ", " or ", " and ", " not ", " so ", " apples ", "\n- ", "\nQuestion: "),
]
noise = st.lists(st.sampled_from(PIECES) | st.characters(), max_size=30).map("".join)
values = st.recursive(
    st.integers(-999, 99999).map(str) | st.sampled_from(["x", r"\pi", "0.5", r"\{1\}"]),
    lambda inner: st.builds(
        lambda form, a, b: form.replace("A", a).replace("B", b),
        st.sampled_from([r"\frac{A}{B}", "(A, B)", r"\sqrt{A} + B", "{A}^{B}"]),
        inner,
        inner,
    ),
    max_leaves=5,
)
FRAMES = [r"So \boxed{V}.", "<answer>V</answer>", "Done.\nAnswer: $V$", "It is\n#### $V$"]
CHATTER = ["", "\n\nI hope this helps!", "\n\nThat took 3 steps, and 4 + 4 = 8 confirms it."]
statements = st.sampled_from(FRAMES)


@seeded
@given(noise, st.integers(1, 3))
def test_any_text_is_read_without_an_error(text, num_parts):
    for answer in (final_answer(text, num_parts), *spellings(f"['{text}']")):
        for part in parts(respell(answer)):
            value, unit = split_unit(part)
            assert part.startswith(value) and (unit or value == part)
            assert bracketed(part) is None or part[0] in "([\\"


@seeded
@given(noise, statements, values, st.sampled_from(CHATTER))
def test_thinking_and_chatter_change_nothing(thought, frame, value, chatter):
    text = f"<think>{thought}</think>{frame.replace('V', value)}{chatter}"
    assert final_answer(text).strip("$") == value


@seeded
@given(noise, noise.filter(lambda text: "</think>" not in text))
def test_thinking_that_never_closes_has_no_answer(before, thought):
    assert final_answer(f"{before}<think>{thought}") == ""


@seeded
@given(statements, values, statements, values)
def test_a_correction_replaces_the_attempt(first_frame, attempt, frame, value):
    text = (
        f"{first_frame.replace('V', attempt)}\nWait, I missed a case.\n{frame.replace('V', value)}"
    )
    assert final_answer(text).strip("$") == value


@seeded
@given(values, values, st.data())
def test_a_last_box_that_is_cut_off_has_no_answer(attempt, value, data):
    kept = value[: data.draw(st.integers(0, len(value)))]
    assert final_answer(rf"\boxed{{{attempt}}}. So \boxed{{{kept}") == ""


@seeded
@given(
    st.lists(values, min_size=2, max_size=4, unique=True), st.sampled_from([" and ", ", ", "\n"])
)
def test_neighbouring_boxes_all_count(items, joint):
    assert final_answer(joint.join(rf"$\boxed{{{item}}}$" for item in items)) == ", ".join(items)


@seeded
@given(st.lists(st.text(r"ab1{}\ ',", min_size=1).map(str.strip), min_size=1, max_size=3))
def test_the_text_of_a_list_reads_as_the_list(items):
    assert spellings(repr(items)) == items


@pytest.mark.parametrize("piece", ["{", r"\boxed{", "<answer>", "Answer: ", "<think>", r"\["])
def test_a_flood_of_one_piece_states_no_number(piece):
    assert not any(map(str.isdigit, final_answer(piece * 50_000)))
