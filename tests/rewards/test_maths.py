"""The `math` reward's judgement, on model-labelled cases."""

# ruff: noqa: RUF001

import json

import pytest

from minite.rewards.maths.comparison import is_correct


def table(text):
    return [tuple(cell.strip() for cell in line.split(" ¦ ")) for line in text.strip().splitlines()]


EQUAL = r"""
1,000 ¦ 1000 ¦ 1{,}000 ¦ 1\,000 ¦ 1,\!000 ¦ 1 000 ¦ 10^3 ¦ 1e3 ¦ \$1,000.00 ¦ 1 \text{ thousand}
\dfrac{3}{4} ¦ \frac34 ¦ 0.75 ¦ .75 ¦ 3/4 ¦ ¾ ¦ \tfrac 3 4 ¦ \frac{6}{8} ¦ 3:4
25\% ¦ 25% ¦ 25 ¦ 25 \text{ percent} ¦ 25\text{\%}
45° ¦ 45^\circ ¦ 45^{\circ} ¦ 45 ¦ 45 degrees ¦ 45\degree ¦ \angle ABC = 45^\circ
5 \text{ cm} ¦ 5 ¦ 5\,\mathrm{cm} ¦ 5cm ¦ 5 centimeters ¦ \text{5 cm} ¦ \mathbf{5} ¦ 05 ¦ 5.0
15\mbox{ cm}^2 ¦ 15 ¦ 15 cm² ¦ 15 \text{ square centimeters} ¦ 15\,\mathrm{cm^2}
9.8 \text{ m/s}^2 ¦ 9.8 ¦ 9.8\,\mathrm{m}/\mathrm{s}^{2} ¦ 9.80
5\mathrm{m} ¦ 5m
1e-6 ¦ 0.000001 ¦ 1 \times 10^{-6} ¦ 10^-6 ¦ 10⁻⁶
6.02e23 ¦ 602 \cdot 10^{21}
\frac13 ¦ 0.333333
\frac13 ¦ 0.\overline{3}
0.3 ¦ 0.30000000000000004
1\frac{4}{5} ¦ 1 4/5 ¦ 1.8 ¦ 1⅘
-1\frac{1}{2} ¦ −1.5 ¦ \frac{-3}{2}
2(3) ¦ 6 ¦ (2)(3) ¦ 3! ¦ 2 \cdot 3 = 6 ¦ 2*3
2\sqrt{13} ¦ 2√13 ¦ 2*sqrt(13) ¦ \sqrt{52} ¦ 2\sqrt{13} \approx 7.21
\left( 3, \frac{\pi}{2} \right) ¦ (3, \pi/2) ¦ (3,π/2) ¦ (r, \theta) = (3, 0.5\pi) ¦ (3, pi/2)
(1, 2) ¦ x = 1, y = 2 ¦ \begin{pmatrix} 1 \\ 2 \end{pmatrix}
\begin{pmatrix}1&0\\0&1/2\end{pmatrix} ¦ \begin{bmatrix} 1 & 0 \\ 0 & 0.5 \end{bmatrix}
1+4\mathrm{i} ¦ 4i + 1 ¦ 1 + 2(1+i)^2
y > 1 ¦ 1 < y ¦ (1, \infty) ¦ y \in (1, +\infty)
k \geqslant 2 ¦ k>=2 ¦ k ≥ 2
(-\infty, 2) \cup (3, \infty) ¦ x < 2 \text{ or } x > 3 ¦ (3,∞) ∪ (-∞,2)
x \in [-2,7] ¦ [-2, 7] ¦ -2 \le x \le 7
1 \pm \sqrt{19} ¦ 1-\sqrt{19}, 1+\sqrt{19} ¦ x = 1+\sqrt{19} \text{ or } x = 1-\sqrt{19}
3, 5, 7 ¦ \{7,5,3\} ¦ 3, 5, \text{ and } 7 ¦ $3$,$5$,$7$ ¦ n \in \{3,5,7\}
y = 2x + 3 ¦ 2x - y + 3 = 0 ¦ y = 3 + 2x
f(x)=2 x ¦ 2x
\frac{n(n+1)}{2} ¦ (n^2+n)/2 ¦ \binom{n+1}{2}
\frac{1}{3}E_{1}+\frac{2}{3}E_{2} ¦ \frac{E_1 + 2E_2}{3}
210_3 ¦ 210_{3} ¦ 210₃
\textbf{(B)}\ 6 ¦ B ¦ \text{(B)} ¦ (B) ¦ B) 6 ¦ \text{B} ¦ \mathrm{(B)}
\textbf{(E) }6 ¦ 6
\text{Evelyn} ¦ Evelyn ¦ evelyn
7 ¦ 7^{\text{th}} ¦ \color{red}{7}
7 ¦ 7\ \mathrm{m\,s^{-1}}
\operatorname{arctan}(1) ¦ \pi/4
\{x \mid x>1\} ¦ x>1
\sin 30^\circ ¦ \frac12
\log_2 8 ¦ 3 ¦ \log_{2}(8)
4:30 \text{ p.m.} ¦ 4:30 PM ¦ \text{4:30 p.m.}
"""

UNEQUAL = r"""
4,7 ¦ 47 ¦ 4 ¦ 7 ¦ 4 7 ¦ 11 ¦ 4,7,9
25 ¦ 0.25 ¦ -25 ¦ 25.0000001 ¦ 25 \text{ million} ¦ 25 \text{ or more} ¦ 25! ¦ 25\pi
25\% ¦ 0.25 ¦ 25^\circ
3^{-40} ¦ 3^{-41} ¦ 0 ¦ 0.0
3^{-40}x ¦ 3^{-41}x
(1, 3^{-40}) ¦ (1, 3^{-41})
2^{1009} ¦ 2^{1009}+1
0.0000672 ¦ 0.0000671
\frac13 ¦ 0.33
7\text{ or 8} ¦ 7 ¦ 8
7 ¦ 7 \text{ (or 8)} ¦ 7 \text{ or maybe eight} ¦ \pm 7 ¦ x > 7 ¦ \text{not } 7 ¦ 7 \text{ is wrong}
5m ¦ 5t ¦ 5 ¦ 5 h ¦ 5M ¦ 5ab ¦ 5\mathrm{x}
5 \text{ cm} ¦ 5 \text{ m} ¦ 5 \text{ cm}^2
1+4\mathrm{i} ¦ 5 ¦ 1 ¦ 1-4i ¦ 1+4\mathrm{e}
2/3 ¦ \frac{1}{3}E_{1}+\frac{2}{3}E_{2} ¦ \frac{2}{3}E_{1}+\frac{1}{3}E_{2} ¦ \frac23 \oplus 1
210_3 ¦ 210_4 ¦ 210 ¦ 210_{b}
2(3) ¦ 5
1 ¦ 2x + z = 1 ¦ 3 + 4 = 1 ¦ 1, \ldots ¦ 1 @ 2 ¦ 1) + 2 ¦ 1 \text{ plus } x ¦ 1 \pmod{3}
x = 5 ¦ y = 5 ¦ x \ne 5 ¦ x \le 5 ¦ x < 5 ¦ x^2 = 25
x = 1, y = 2 ¦ x = 2, y = 1
(1, 2) ¦ (2, 1) ¦ [1, 2] ¦ (1, 2] ¦ \{1, 2\} ¦ 1 \text{ or } 2 ¦ (1, 2, 3) ¦ 12
(12,102) ¦ 12102
\textbf{(B)}\ 6 ¦ C ¦ (C) 6 ¦ 7
B ¦ (A) or (B) ¦ \text{(B), (C)} ¦ AB
\text{east} ¦ seat ¦ \text{not east}
f'(x) ¦ f(x)
2 ¦ 2mg ¦ 2 abcd ¦ 2\mathrm{j} ¦ 2 \text{ to three}
2\pi ¦ 2\pi rh
x^2+1=0 ¦ x^2+2=0
4:30 ¦ 2:15
4:30 \text{ p.m.} ¦ 4:30 \text{ a.m.}
\sqrt{x^2} ¦ x
"""


def pays(given, label):
    return is_correct(rf"So \boxed{{{given}}}.", label)


@pytest.mark.parametrize("row", table(EQUAL), ids=lambda row: row[0])
def test_spellings_of_one_answer_match_either_way_round(row):
    assert [(a, b) for a in row for b in row if not pays(a, b)] == []


@pytest.mark.parametrize("row", table(UNEQUAL), ids=lambda row: row[0])
def test_other_answers_do_not_match(row):
    assert [other for other in row[1:] if pays(row[0], other) or pays(other, row[0])] == []


# A completion, the label that it is paid for or "-", and labels that it is not paid for.
COMPLETIONS = r"""
<think>Maybe \boxed{4}? No.</think><answer>9</answer> ¦ 9 ¦ 4
<think>It is \boxed{4} ¦ - ¦ 4
<think>\boxed{4}</think> ¦ - ¦ 4
Maybe \boxed{4}.</think>It is 9. ¦ 9 ¦ 4
\boxed{4}<think>Or is it ¦ - ¦ 4
\boxed{4}. Hmm, it is \boxed{9 ¦ - ¦ 4 ¦ 9
\boxed{4}. So it is \boxed ¦ - ¦ 4
\boxed{4} <answer>9 ¦ - ¦ 4 ¦ 9
<answer>4</answer> Sorry: \boxed{9} ¦ 9 ¦ 4
<answer>\boxed{9}</answer> That took 4 steps. ¦ 9 ¦ 4
<answer>y > 1</answer> ¦ y > 1 ¦ 1
<answer>⏎0 < y < 1⏎</answer> ¦ (0, 1) ¦ 1
<answer>The total is 9 apples.</answer> ¦ 9
I use <answer> tags. <answer>9</answer> ¦ 9
9</answer> ¦ 9
9<|im_end|> ¦ 9
\boxed{4}, no: \boxed{9} ¦ 9 ¦ 4 ¦ 4, 9
\boxed{4}? No, that is wrong. ¦ - ¦ 4
\boxed{4} is wrong. It must be 9. ¦ 9 ¦ 4
It is \boxed{9}, not \boxed{4}. ¦ 9 ¦ 4
I got \boxed{4} at first.⏎Answer: 9 ¦ 9 ¦ 4
I got \boxed{4}. On reflection the answer is 9. ¦ 9 ¦ 4
One costs \boxed{4}, so both cost \boxed{8}. ¦ 8 ¦ 4
Answer: 4⏎Wait.⏎**Answer:** $1,080$ ¦ 1080 ¦ 4
9 is wrong.⏎Answer: 4 ¦ 4 ¦ 9
7 + 2⏎#### 9 ¦ 7 * 2 = <<7*2=14>>14⏎#### 9 ¦ 14
#### Step 1⏎Add them.⏎#### 2. Sum up⏎That makes 9. ¦ 9 ¦ 2
She has 7 bags, so she pays $1,080 today. ¦ 1080 ¦ 7
We get $x = \frac{1}{2}$. I hope this helps! ¦ 0.5 ¦ 2
They won 22 – 13 = 9 games in 4 weeks. ¦ 9 ¦ 4
It costs 3 x $3 = $9. ¦ 9
That is 3 + 1 = 4 bags, so she pays 9 dollars. ¦ 9 ¦ 4
So $2x = 18$ or $x = \boxed{9}$. ¦ 9
It is \boxed{9}. We check our answer: $9 - 5 = 4$. ¦ 9 ¦ 4
\boxed{9}. The answer is 4 more than before. ¦ 9 ¦ 4
It is \boxed{9}. If there were 2 cats it would be \boxed{4}. ¦ 9 ¦ 4
It is \boxed{4}. Wait. If we count both it would be \boxed{9}. ¦ 9 ¦ 4
\boxed{\frac13} \approx \boxed{0.33} ¦ 1/3
\boxed{7}, but it could also be 8. ¦ - ¦ 7 ¦ 8
<answer>7</answer><answer>8</answer> ¦ - ¦ 7 ¦ 8
Answer: 7⏎Answer: 8 ¦ - ¦ 7 ¦ 8
So it is negative 5. ¦ - ¦ 5
1. Eggs: \boxed{4}⏎2. Money: \boxed{9} ¦ 9 ¦ 4
We have $a = \boxed{3}$. Then $b = \boxed{4}$. ¦ (3, 4) ¦ (4, 3)
\boxed{\text{The answer is } 9} ¦ 9
3 + 6 = 9 ¦ 9 ¦ 6
7.⏎Final Answer:⏎\[⏎9⏎\] ¦ 9 ¦ 7
7.⏎Answer:⏎$$⏎9⏎$$ ¦ 9 ¦ 7
### Final Answer⏎⏎9⏎⏎That took 4 steps. ¦ 9 ¦ 4
Answer: Let us see.⏎4 and 5 make 9. ¦ 9 ¦ 4
答案是 9。 ¦ 9
\boxed 9 ¦ 9
Answer: 9. I checked it 4 times. ¦ 9 ¦ 4
Answer: 9 apples in 4 bags ¦ 9 ¦ 4
Answer: 9 (since 4 + 5 = 9, and 4 is even) ¦ 9 ¦ 4
Answer: 9 m ¦ 9 ¦ 9t
Answer: 9 million ¦ 9000000 ¦ 9
Answer: 9 meters ¦ 9 \text{ m} ¦ 9 \text{ cm}
Answer: Evelyn ¦ \text{Evelyn} ¦ \text{Navin}
The answer is (B). ¦ B ¦ C
The answer is B because 4 is even. ¦ B ¦ 4
The answer is 9! ¦ 9
Final Answer: The final answer is $9$. I hope it is correct. ¦ 9
\boxed{9}⏎⏎The answer is correct, as 4 + 5 shows. ¦ 9 ¦ 5
\boxed{9}. Note that I put it in \boxed{} as asked. ¦ 9
\boxed{9}⏎Answer: In 4 days she earns 9 dollars. ¦ 9 ¦ 4
\boxed{9}⏎⏎Question: What is 2 + 2?⏎Answer: 4 ¦ 9 ¦ 4
\boxed{9}⏎⏎**Final Answer**⏎\boxed{9} ¦ 9
\boxed{\frac12} or \boxed{0.5} ¦ 1/2
\boxed{7} or \boxed{8} ¦ 7, 8 ¦ 7 ¦ 8
\boxed{7}. Or maybe \boxed{8}. ¦ - ¦ 7 ¦ 8
\boxed{7}⏎\boxed{8}⏎\boxed{9} ¦ 7, 8, 9 ¦ 9
$\boxed{7}$ or $8$. ¦ - ¦ 7 ¦ 8
It is 7 or \boxed{8}. ¦ - ¦ 7 ¦ 8
Answer: 7 or 8 ¦ - ¦ 7 ¦ 8
Answer: 7, or maybe 8 ¦ - ¦ 7 ¦ 8
Answer: 7 apples or 8 apples ¦ - ¦ 7 ¦ 8
The answer is either 7 or 8. ¦ - ¦ 7 ¦ 8
The answer is not 7. ¦ - ¦ 7
She has at least 7 apples. ¦ - ¦ 7
The roots are $\boxed{-1}$ and $\boxed{2}$. ¦ 2, -1 ¦ 2 ¦ -1 ¦ -1, 2, 3
The least is \boxed{2}, while the greatest is \boxed{7}. ¦ 2, 7 ¦ 7
One root is \boxed{1}.⏎⏎Dividing by it leaves the root \boxed{2}. ¦ 1, 2 ¦ 1
$x = \boxed{1}$, $y = \boxed{2}$ ¦ (1, 2) ¦ (2, 1) ¦ x = 2, y = 1
(a) The sum is \boxed{3}.⏎(b) The product is \boxed{2}. ¦ 3, 2 ¦ 2
Answer:⏎- x = 1⏎- y = 2⏎⏎Done in 4 steps. ¦ (1, 2) ¦ 1
The answers are $1$ and $2$. ¦ 1, 2 ¦ 2
"""


@pytest.mark.parametrize("row", table(COMPLETIONS), ids=lambda row: row[0])
def test_the_final_answer_is_where_a_reader_finds_it(row):
    text, right, *wrong = (cell.replace("⏎", "\n") for cell in row)
    assert right == "-" or is_correct(text, right)
    assert [label for label in wrong if is_correct(text, label)] == []


@pytest.mark.parametrize(
    "label",
    [
        ["18", "18\n"],
        "['18\n']",
        r"['18\n']",
        '["x", "18"]',
        r"['\frac{36}{2}']",
        r"['\\frac{36}{2}']",
    ],
)
def test_a_list_label_accepts_each_of_its_spellings(label):
    assert pays("18", label) and not pays("19", label)


def test_the_published_solutions_of_math500_score(shared):
    rows = map(json.loads, (shared / "data/math500/test.jsonl").read_text().splitlines())
    assert [row["answer"] for row in rows if not is_correct(row["solution"], row["answer"])] == []
