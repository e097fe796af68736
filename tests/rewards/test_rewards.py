import os
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from minite.data.examples import Example
from minite.rewards import Answer, Reward
from minite.rewards.functions import CheckedFunction
from minite.support.errors import InputError

CHAT = [{"role": "user", "content": "1+1="}]
RECORD = {
    "prompt": CHAT,
    "data_source": "sums",
    "reward_model": {"ground_truth": 2},
    "extra_info": {"bonus": 10},
    "metadata": {"bonus": 20},
}


def answers(*texts, label="2"):
    return [Answer(Example(CHAT, label, "line 1", RECORD), text, [5], [6, 7]) for text in texts]


@pytest.fixture(scope="module")
def math_reward():
    pytest.importorskip("math_verify")
    with Reward("math", time_limit=1) as reward:
        yield reward


@pytest.fixture
def reward_file(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def write(source):
        (tmp_path / "mine.py").write_text(textwrap.dedent(source))
        return f"{tmp_path}/mine.py:f"

    return write


@pytest.mark.parametrize(
    ("first", "second", "equal"),
    [
        ("1,000", "1000", True),
        (r"\dfrac{3}{4}", r"\frac34", True),
        (r"\dfrac{3}{4}", "0.75", True),
        (r"\frac34", "0.75", True),
        (r"25\%", "25%", True),
        (r"25\%", "25", True),
        (r"25\%", "0.25", False),
        ("4,7", "47", False),
        ("25", "0.25", False),
        ("3^{-40}", "3^{-41}", False),
        ("1e-6", "0.000001", True),
        (r"\left( 3, \frac{\pi}{2} \right)", r"(3, \pi/2)", True),
    ],
)
def test_math_judges_either_way_round(first, second, equal, math_reward):
    for given, label in ((first, second), (second, first)):
        assert math_reward(answers(rf"So \boxed{{{given}}}.", label=label)) == [float(equal)]


@pytest.mark.parametrize(
    ("text", "score"),
    [
        (r"\boxed{7}, no: \boxed{1080}", 1),
        (r"\boxed{1080}, no: \boxed{7}", 0),
        ("Answer: 7\nWait.\n**Answer:** $1,080$", 1),
        ("1080 is wrong.\nAnswer: 7", 0),
        ("7 + 1073\n#### 1080", 1),
        ("She has 7 bags, so she pays 1080 dollars.", 1),
        ("7.\nFinal Answer:\n\\[\n1080\n\\]", 1),
        ("7.\nAnswer:\n$$\n1080\n$$", 1),
        ("<think>7</think><answer>1080</answer>", 1),
        ("", 0),
    ],
)
def test_math_finds_the_final_answer(text, score, math_reward):
    assert math_reward(answers(text, label="7 * 2 = <<7*2=14>>14\n#### 1,080")) == [score]


def test_math_prints_nothing(capfd):
    with Reward("math") as reward:
        assert reward(answers(r"\boxed{4/2}")) == [1]
    assert capfd.readouterr() == ("", "")


def test_math_stops_a_check_that_hangs_also_off_the_main_thread(math_reward):
    hard = [r"\boxed{7^{7^{7^{7}}}}", r"\boxed{(10^{12})!}", "{" * 50_000]
    first_worker = math_reward._worker.pid
    with ThreadPoolExecutor(1) as pool:
        scores = pool.submit(math_reward, answers(*hard, r"\boxed{6/2}", label="3")).result()
    assert scores == [0, 0, 0, 1] and math_reward.num_timeouts >= 1
    with pytest.raises(ProcessLookupError):
        os.killpg(first_worker, 0)


def test_a_function_that_hangs_loses_only_that_answer(reward_file):
    name = reward_file("""
        def f(prompts, completions, labels):
            while "hang" in completions:
                pass
            return [len(text) for text in completions]
    """)
    with Reward(name, time_limit=1) as reward:
        assert reward(answers("a", "hang", "abc")) == [1, 0, 3]
        assert reward.num_timeouts == 1


FRAMEWORKS = {
    "minite": """
        def f(p, c, l):
            assert p == ["1+1="] * 2
            return [10 * (a == b) for a, b in zip(c, l)]
    """,
    "trl": """
        def f(completions, extra_info, **kwargs):
            assert kwargs["prompts"][0][0]["role"] == "user"
            assert kwargs["completion_ids"][0] == [6, 7]
            pairs = zip(completions, extra_info)
            return [e["bonus"] if c[0]["content"] == "2" else None for c, e in pairs]
    """,
    "verl": """
        def f(data_source, solution_str, ground_truth, extra_info=None):
            right = data_source == "sums" and int(solution_str) == ground_truth
            return {"score": extra_info["bonus"] * right, "acc": right}
    """,
    "verl batch": """
        def f(data_sources, solution_strs, ground_truths, extra_infos):
            return [10 * (int(s) == g) for s, g in zip(solution_strs, ground_truths)]
    """,
    "slime": """
        import asyncio
        async def f(args, sample, **kwargs):
            await asyncio.sleep(0)
            assert sample.tokens == [5, 6, 7] and sample.status == sample.Status.COMPLETED
            return sample.metadata["bonus"] / args.rollout_n * (sample.response == sample.label)
    """,
    "slime batch": """
        async def f(args, samples):
            return [10 * (s.response == s.label) for s in samples]
    """,
}


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_functions_written_for_other_frameworks(framework, reward_file):
    with Reward(reward_file(FRAMEWORKS[framework]), settings={"rollout_n": 2}) as reward:
        assert reward(answers("2", "3")) == [10, 0]
        assert reward.needs_records == (framework != "minite")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(p, c, l): return 1 / 0", r"ZeroDivisionError.*mine.py, line 1"),
        ("def f(p, c, l): return [1]", "returned 1 values for 2 completions"),
        ("def f(p, c, l): return 1", "returned 1 for 2"),
        ("def f(p, c, l): return [1, float('nan')]", "returned nan for the completion 'b'"),
        ("def f(p, c, l): return ['1', '0']", "finite numbers"),
        ("def f(completions, solution, **kw): pass", "takes 'solution', which is not one of"),
        ("def ff(p, c, l): pass", "Did you mean 'ff'"),
        ("def f(:", "SyntaxError"),
    ],
)
def test_a_faulty_function_is_named(source, message, reward_file):
    with pytest.raises(InputError, match=message):
        CheckedFunction(reward_file(source), {})(answers("a", "b"))


def test_a_function_that_ends_its_process_is_an_error(reward_file):
    with (
        Reward(reward_file("import os\ndef f(p, c, l): os._exit(3)")) as reward,
        pytest.raises(InputError, match="status 3"),
    ):
        reward(answers("a"))


def test_an_unknown_name_suggests_one():
    with pytest.raises(InputError, match="Did you mean 'math'"):
        Reward("maths")
