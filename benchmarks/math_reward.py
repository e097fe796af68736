"""How often the `math` reward pays right answers in other spellings, and wrong answers.

    python benchmarks/math_reward.py gsm8k/test.jsonl math500/test.jsonl ... [--sample N] [--show]

Each distinct gold answer is rewritten in every way below that changes it, and put in a frame drawn
at random. The label stays as published. The rewriting is textual, and shares no code with the
reward.
"""

import argparse
import random
import re
from collections import Counter
from decimal import Decimal

from minite.data.examples import DataOptions, load_examples
from minite.rewards import Answer, Reward

FRAMES = [
    r"Adding 2 and 17, we get $\boxed{GOLD}$.",
    "So after 3 steps:\n\\[\n\\boxed{GOLD}\n\\]",
    r"<think>Is it \boxed{123457}? No.</think> It is \(\boxed{GOLD}\).",
    "\\boxed{GOLD}\n\nI hope this helps! I checked it in 2 ways.",
    "That takes 3 steps.\nAnswer: GOLD",
    "That takes 3 steps.\n\n**Final Answer:** $GOLD$",
    "We tried 12 cases. The final answer is $GOLD$. I hope it is correct.",
    "<think>Perhaps 123457.</think>\n<answer>GOLD</answer>",
]
WRONG_FRAMES = {
    "given up": r"<think>Maybe \boxed{GOLD}? No.</think><answer>123457</answer>",
    "corrected": r"I get \boxed{GOLD}. Wait, that misses a case. It is \boxed{123457}.",
    "still thinking": r"<think>It could be \boxed{GOLD}, but let me",
    "last box cut off": r"First \boxed{GOLD}. Checking again gives \boxed{12",
    "hedge in a box": r"\boxed{GOLD \text{ or 123457}}",
    "hedge of boxes": r"It is \boxed{123457} or \boxed{GOLD}.",
    "hedge in a line": "Answer: 123457 or $GOLD$",
}
FRACTION = r"\\d?frac\{(\d+)\}\{(\d+)\}"
INTEGER = r"\A-?\d+\Z"
UNICODE = {
    r"\^\{?\\circ\}?": "°", r"\\pi": "π", r"\\infty": "∞", r"\\cup": "\u222a", r"\\pm": "±",
    r"\\cdot": "·", r"\\geqslant": "≥", "-": "\u2212", r"\\sqrt\{(\d+)\}": r"√\1 ",
    r"\^(?:2|\{2\})": "²",
}  # fmt: skip


def sub(pattern, replacement, count=0):
    return lambda gold: re.sub(pattern, replacement, gold, count=count)


def grouped(separator):
    return sub(INTEGER, lambda m: f"{int(m[0]):,}".replace(",", separator))


def as_unicode(gold):
    for pattern, sign in UNICODE.items():
        gold = re.sub(pattern, sign, gold)
    return gold


def as_decimal(match):
    value = Decimal(match[1]) / Decimal(match[2])
    return f"{value:f}" if len(str(value)) < 10 else match[0]


def sized(gold):
    if "sqrt[" in gold:
        return gold
    return re.sub(
        r"(?<!right)[)\]]", r"\\right\g<0>", re.sub(r"(?<!left)[(\[]", r"\\left\g<0>", gold)
    )


def swapped(match):
    is_whole_term = match[1].count("{") == match[1].count("}")
    return f"{match[2]}+{match[1]}" if is_whole_term else match[0]


def members(gold):
    """Of a list with commas outside all brackets."""
    depth, found = 0, [""]
    for char in gold:
        depth += (char in "([{") - (char in ")]}")
        if char == "," and not depth:
            found.append("")
        else:
            found[-1] += char
    is_list = not re.search(r"\\!|where|\A\d{1,3}(,\d{3})+\Z", gold)
    return [one.strip() for one in found] if is_list else [gold]


def on_lists(change):
    return lambda gold: change(members(gold)) if len(members(gold)) > 1 else gold


RESPELLINGS = {
    "dfrac": sub(r"\\frac", r"\\dfrac"),
    "slash": sub(rf"\A(-?){FRACTION}\Z", r"\1\2/\3"),
    "decimal": sub(rf"(?<![\d ]){FRACTION}\Z", as_decimal),
    "sign in the numerator": sub(r"\A-\\frac\{(\d+)\}", r"\\frac{-\1}"),
    "no braces": sub(r"(\\sqrt|\^|_)\{(\d)\}(?! ?\d)", r"\1\2"),
    "braces": sub(r"(\\sqrt|\^|_)(\d)", r"\1{\2}"),
    "plain root": sub(r"\\sqrt\{(\d+)\}", r" sqrt(\1)"),
    "cdot": sub(r"(?<=\d) ?(?=\\sqrt|\\pi)", r" \\cdot "),
    "sized brackets": sized,
    "plain brackets": sub(r"\\left|\\right", ""),
    "spaces": sub(r"(?<=[\w})])([-+=])(?=[\w\\])", r" \1 "),
    "no spaces": sub(r"(?<![a-z]) +| +(?![a-z])", ""),
    "unicode": as_unicode,
    "commas": grouped(","),
    "LaTeX commas": grouped("{,}"),
    "thin spaces": grouped(r"\,"),
    "point zero": sub(INTEGER, r"\g<0>.0"),
    "leading zero": sub(r"\A\.", "0."),
    "unit": sub(INTEGER, r"\g<0> \\text{ units}"),
    "dollars": sub(r"\A\d+\Z", r"\\$\g<0>"),
    "no unit": sub(r"\^\{?\\circ\}?|\\?%|\\\$|(?<=[\d ])\\(?:text|mbox)\{ \w+\}(\^2)?", ""),
    "degrees in words": sub(r"\^\{?\\circ\}?\Z", r"\\text{ degrees}"),
    "bold": sub(INTEGER, r"\\mathbf{\g<0>}"),
    "no text": sub(r"\A\\text\{\(?(\w+)\)?\}\Z", r"\1"),
    "named": sub(r"\A[^=,a-zA-Z]+\Z|\A-?\\(frac|sqrt)[^=,]+\Z", r"z = \g<0>"),
    "unnamed": sub(r"\A(?:\w|\w\(\w\)) ?=(?=[^=]+\Z)", ""),
    "terms swapped": sub(r"\A([^-+=,()]+)\+([^-+=,()]+)\Z", swapped),
    "list reversed": on_lists(lambda found: ", ".join(reversed(found))),
    "list with and": on_lists(lambda found: r" \text{ and } ".join(found)),
    "bmatrix": sub("pmatrix", "bmatrix"),
}
CHANGES = {
    "first number + 1": sub(r"\d+", lambda m: str(int(m[0]) + 1), 1),
    "last number + 1": sub(r"\d+(?=\D*\Z)", lambda m: str(int(m[0]) + 1)),
    "digit added": sub(r"[1-9]\d*(?=\D*\Z)", r"\g<0>7"),
    "sign": sub(r"\A(-?)(?=[1-9]|\\frac|\\sqrt)", lambda m: "" if m[1] else "-"),
    "slightly off": sub(INTEGER, r"\g<0>.0001"),
    "percent as a share": sub(r"\A[1-9]\d*\Z", lambda m: f"{Decimal(m[0]) / 100:f}"),
    "inverted": sub(FRACTION, r"\\frac{\2}{\1}", 1),
    "no root": sub(r"\\sqrt(?=\{)", "", 1),
    "no pi": sub(r"(?<=\d) ?\\pi", "", 1),
    "letter added": sub(r"\A-?[1-9]\d*\Z", r"\g<0>m"),
    "imaginary": sub(r"\A-?[1-9]\d*\Z", r"\g<0>\\mathrm{i}"),
    "other letter": sub(r"(?<![\\a-zA-Z])[a-z](?![a-z(]| ?=| \\in)", "w", 1),
    "other option": sub(r"\([A-E]\)", "(F)"),
    "last term only": sub(r"\A[^=,(){}]+\+", ""),
    "other bracket": sub(r"\]\Z", ")"),
    "pair swapped": sub(r"\A\(([^,()]+),([^,()]+)\)\Z", r"(\2,\1)"),
    "member missing": on_lists(lambda found: ", ".join(found[:-1])),
    "member added": lambda gold: f"{gold}, 123457",
    "bound": sub(INTEGER, r"x > \g<0>"),
}


def gold_of(example):
    text = example.label.rpartition("####")[2]
    text = re.sub(r"(?<!\\)\$", "", text).strip().rstrip(".")
    return text.replace(",", "") if "####" in example.label else text


def cases(example, draws):
    """Whether each completion is right, how it was made, and its text."""
    gold = gold_of(example)
    yield True, "as it is", draws.choice(FRAMES).replace("GOLD", gold)
    for is_right, ways in ((True, RESPELLINGS), (False, CHANGES)):
        for name, way in ways.items():
            if (changed := way(gold)) != gold:
                yield is_right, name, draws.choice(FRAMES).replace("GOLD", changed)
    if len(parts := members(gold)) > 1:
        yield True, "a box each", "They are " + " and ".join(rf"$\boxed{{{p}}}$" for p in parts)
    name = draws.choice(list(WRONG_FRAMES))
    yield False, name, WRONG_FRAMES[name].replace("GOLD", gold)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("files", nargs="+")
    parser.add_argument("--sample", type=int, help="so many gold answers of each file")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--show", action="store_true", help="print each misjudged case")
    options = parser.parse_args()
    tried, paid, draws = Counter(), Counter(), random.Random(options.seed)
    with Reward("math", workers=1) as reward:
        for file in options.files:
            examples = load_examples(DataOptions(file), need_labels=True)
            distinct = list({gold_of(example): example for example in examples}.values())
            for example in draws.sample(
                distinct, min(options.sample or len(distinct), len(distinct))
            ):
                made = list(cases(example, draws))
                scores = reward([Answer(example, text) for *_, text in made])
                rows = [file, "all", *["not integers"] * (not re.match(INTEGER, gold_of(example)))]
                for (is_right, name, text), score in zip(made, scores, strict=True):
                    tried.update((row, is_right) for row in rows)
                    paid.update((row, is_right) for row in rows if score)
                    if options.show and score != is_right:
                        print(f"{name}: {text!r} scores {score:g} for {example.label[-80:]!r}")
    print("| Gold answers | Respelt, and paid | Made wrong, and paid |\n|---|---|---|")
    for row in (*options.files, "all", "not integers"):
        counts = ((paid[row, is_right], tried[row, is_right]) for is_right in (True, False))
        print(f"| {row} |", *(f"{a:,} of {b:,} ({a / max(b, 1):.2%}) |" for a, b in counts))
    print(f"{reward.num_timeouts} checks ran into a limit")


if __name__ == "__main__":
    main()
