import hashlib
import json
import os
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from minite.data.examples import DataOptions, Example, load_examples
from minite.rewards import Answer, Reward
from minite.rewards.functions import CheckedFunction
from minite.rewards.scores import summarise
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


def test_math_prints_nothing(capfd):
    with Reward("math") as reward:
        assert reward(answers(r"\boxed{4/2}")) == [1]
    assert capfd.readouterr() == ("", "")


def test_answers_begun_in_any_order_get_their_own_scores(math_reward):
    given = answers(r"\boxed{2}", r"\boxed{3}", r"\boxed{4/2}", r"\boxed{5}")
    for early in (given[3:], [], given[:1], answers("one that is never asked for")):
        math_reward.begin(early)
    assert math_reward(given) == [1, 0, 1, 0]


def test_a_function_of_all_answers_is_not_begun_on_some(reward_file):
    given = answers("a", "b", "c")
    with Reward(
        reward_file("def f(completions): return [1 / (len(completions) - 1)] * 3")
    ) as reward:
        reward.begin(given[:1])
        assert reward(given) == [0.5] * 3


def test_math_stops_a_check_that_hangs_also_off_the_main_thread(math_reward):
    hard = [r"\boxed{7^{7^{7^{7}}}}", r"\boxed{(10^{12})!}", "{" * 50_000]
    first_worker = math_reward._terms[0].pool._workers[0].process.pid
    with ThreadPoolExecutor(1) as pool:
        scores = pool.submit(math_reward, answers(*hard, r"\boxed{6/2}", label="3")).result()
    assert scores == [0, 0, 0, 1] and math_reward.num_timeouts >= 1
    with pytest.raises(ProcessLookupError):
        os.killpg(first_worker, 0)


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
        ("def f(p, c, l): return [1e308, -1e308]", r"returned 1e\+308 .* within ±1e\+30"),
        ("def f(p, c, l): return [{'acc': 1}] * 2", "mappings with such a 'score'"),
        ("def f(p, c, l): raise MemoryError", "MemoryError: out of memory"),
        ("def f(completions, labels, level): pass", "takes 'level', which is not one of"),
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


def groups(*texts_of_groups):
    return [a._replace(group=i) for i, texts in enumerate(texts_of_groups) for a in answers(*texts)]


def values(scores):
    return [score.value for score in scores]


@pytest.mark.parametrize(
    "parameters",
    [
        "labels, prompts, completions",
        "completions, labels, prompts",
        "*, labels, completions, prompts",
        "completions, labels, prompts, /",
        "prompts, completions, labels, metadata=7, **kwargs",
        "prompts, labels, completions, scale=2",
        "responses, references, questions, **kwargs",
        "completion, label, prompt",
    ],
)
def test_known_names_get_what_they_say(parameters, reward_file):
    name = reward_file(f"""
        KNOWN = dict(pro="1+1=", que="1+1=", com="text", res="text", lab="2", ref="2")
        def f({parameters}):
            given = {{k: v for k, v in locals().items() if k[:3] in KNOWN}}
            assert locals().get("metadata", 7) == 7
            return [sum(value == [KNOWN[key[:3]]] for key, value in given.items())]
    """)
    assert values(CheckedFunction(name, {})(answers("text"))) == [3]


def test_a_name_that_is_not_ours_is_a_column_unless_it_stands_in_order(reward_file):
    column = CheckedFunction(
        reward_file("def f(completions, metadata): return [metadata[0]['bonus']]"), {}
    )
    assert column.traits.needs_records and values(column(answers("a"))) == [20]
    third = CheckedFunction(
        reward_file("def f(prompts, completions, outputs): return map(int, outputs)"), {}
    )
    assert values(third(answers("7"))) == [2]


def test_mappings_and_logged_metrics_become_figures(reward_file):
    name = reward_file("""
        def f(completions, log_metric, log_extra, **kwargs):
            log_metric("calls", 1), log_metric("calls", 2), log_extra("note", ["a", "b", "c"])
            return [{"score": 1, "acc": True, "pred": "2"}, None, {"score": 0.5, "acc": False}]
    """)
    assert summarise(CheckedFunction(name, {})(answers("a", "b", "c"))) == {
        "reward": 0.75,
        "reward_calls": 1.5,
        "reward_score": 0.75,
        "reward_acc": 0.5,
        "reward_unscored": 1,
        "reward_timeouts": 0,
    }


def test_a_function_of_trls_lazy_module():
    pytest.importorskip("trl")
    function = CheckedFunction("trl.rewards:think_format_reward", {})
    assert values(function(answers("<think>a</think>b", "b"))) == [1, 0]


def test_labels_that_are_lists_or_mappings_arrive_whole(reward_file, tmp_path):
    def load(*labels):
        rows = [json.dumps({"prompt": "p", "label": label}) for label in labels]
        (tmp_path / "rows.jsonl").write_text("\n".join(rows))
        examples = load_examples(DataOptions(str(tmp_path / "rows.jsonl")), need_labels=True)
        return [Answer(example, "18") for example in examples]

    slime = CheckedFunction(reward_file("def f(args, sample): return sample.label['n']"), {})
    assert values(slime(load({"n": 4}))) == [4]
    lists = load(["17", "18\n"], [19, 18], "['18\\n']", "['17' '18']", "[17, 18]", ["19", "17"])
    for name in ("exact", "math"):
        assert values(CheckedFunction(name, {})(lists)) == [1, 1, 1, 1, 0, 0]


def test_a_retry_never_splits_a_group(reward_file):
    name = reward_file("""
        def f(prompts, completions, labels):
            while "hang" in completions:
                pass
            return [sorted(completions).index(text) for text in completions]
    """)
    with Reward(name, time_limit=0.5, workers=None) as reward:
        scores = reward.score(groups(["b", "a"], ["hang", "a"], ["c", "d"]))
    assert values(scores) == [1, 0, None, None, 0, 1] and reward.num_timeouts == 2


def test_a_function_of_one_answer_that_hangs_loses_only_that_answer(reward_file):
    name = reward_file("""
        def f(solution_str, **kwargs):
            while solution_str == "hang":
                pass
            return len(solution_str)
    """)
    with Reward(name, time_limit=0.5, workers=1) as reward:
        assert values(reward.score(answers("a", "hang", "abc"))) == [1, None, 3]


def test_workers_run_side_by_side_and_change_no_reward(reward_file, tmp_path):
    name = reward_file(f"""
        import os, pathlib, time
        def f(prompts, completions, labels):
            pathlib.Path("{tmp_path}", f"{{os.getpid()}}.pid").touch()
            while len(list(pathlib.Path("{tmp_path}").glob("*.pid"))) < 3:
                time.sleep(0.01)
            return [sorted(completions).index(text) for text in completions]
    """)
    for workers in (3, 1):
        with Reward(name, workers=workers) as reward:
            assert reward(groups("ba", "cd", "fe", "ab")) == [1, 0, 0, 1, 1, 0, 0, 1]


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_only_the_call_that_raised_is_made_again(kind, reward_file):
    name = reward_file(f"""
        calls = []
        {kind} f(args, sample):
            calls.append(sample.response)
            if calls.count(sample.response) <= int(sample.response):
                raise ConnectionError("judge")
            return calls.count(sample.response)
    """)
    function = CheckedFunction(name, {}, pauses=[0, 0])
    assert values(function(answers("0", "2", "1"))) == [1, 3, 2]
    with pytest.raises(InputError, match=r"ConnectionError: judge.*last of 3 tries"):
        function(answers("3"))


def test_an_import_that_hangs_is_named(reward_file, monkeypatch):
    monkeypatch.setattr("minite.rewards.pool.LEAST_IMPORT_SECONDS", 0.5)
    with pytest.raises(InputError, match=r"importing the reward .* took over 0.5 s"):
        Reward(reward_file("import time\ntime.sleep(600)"), time_limit=0.1)


def test_several_rewards_add_up_by_weight(reward_file):
    name = reward_file("""
        def f(completions):
            return [None if text == "" else {"score": len(text), "long": 1} for text in completions]
    """)
    with Reward(["exact", name], weights=[2, 0.5]) as reward:
        scores = reward.score(answers("2", "abc", ""))
    assert values(scores) == [2.5, 1.5, 0] and [s.is_right for s in scores] == [True, False, False]
    assert scores[1].parts == {"exact": 0, "acc": 0, "f": 3, "score": 3, "long": 1}
    with pytest.raises(InputError, match="1 reward weights for 2 rewards"):
        Reward(["exact", name], weights=[2])


def test_the_fingerprint_covers_the_files_neighbours(reward_file, tmp_path):
    name = reward_file("import json, beside\ndef f(p, c, l): return [beside.X]")
    (tmp_path / "beside.py").write_text("X = 1")
    with Reward(name) as reward:
        assert reward.fingerprint.keys() == {"mine.py", "beside.py"}
        assert reward.fingerprint["beside.py"] == hashlib.sha256(b"X = 1").hexdigest()
        reward.close()
        (tmp_path / "beside.py").write_text("X = 22")
        with pytest.raises(InputError, match="edited while it was in use"):
            reward(answers("a"))
