"""How the built-in rewards read a reply and an answer."""

import subprocess
import sys

import pytest

from tests.harness import ROOT
from tests.test_rewards import make_scorer, rewards_of, score

NAN = float("nan")
GSM8K = "48 + 24 = <<48+24=72>>72\n#### 72"

EXACT_MATCH = [
    (" 75\n", 75, 1),
    ("75.", "75", 0),
    ("It is 75", "75", 0),
    ("75", 75.0, 1),
    ("75.0", 75.0, 1),
    ("75", "75.0", 1),
    ("1.1", "1.10", 0),
    ("1.10", 1.1, 1),
    ("7", "007", 0),
    ("0.00001", 1e-5, 1),
    ("true", True, 1),
    ("2", ["2"], 1),
    ("two", [2, "two"], 1),
    ("two", '["2", "two"]', 1),
    ("two", "['2', 'two']", 1),
    ("3", ["2"], 0),
    ("75", None, None),
    ("nan", NAN, None),
    ("", "", None),
    ("[]", [], None),
    ("72", GSM8K, 1),
    ("Add them.\n#### 72", GSM8K, 1),
    ("48 + 24 = 72\n#### 71", GSM8K, 0),
    ("1200", "Add.\n#### 1,200", 1),
    ("<think>14?</think>\n15", "15", 1),
    ("<think>15", "15", 0),
    ("So <answer> Paris </answer>", "Paris", 1),
    ("So it is \\boxed{15}.", "15", 1),
]
LAST_WORD = [
    ("It is 75.", "75", 1),
    ("It is 75.", 75.0, 1),
    ("75 is it", "75", 0),
    ("", "75", 0),
    ("She has 72", GSM8K, 1),
    ("<think>It could be 15", "15", 0),
    ("[THINK]14[/THINK]15", "15", 1),
    ("<answer>15</answer>", ["15"], 1),
]
MATH = [
    ("3 * 400 = 1200, or 100 dozen\n#### 1,200", "Add 2 and 3.\n#### 1200", 1),
    ("So she has 72 clips.", GSM8K, 1),
    ("So 48 + 24 = 72.", GSM8K, 1),
    ("3 x 24 = 72", GSM8K, 1),
    ("She pays $48 and $24, so $72.", GSM8K, 1),
    ("To answer this, add 48 and 24 to get 72.", GSM8K, 1),
    ("The answer is **72**, from 48 and 24.", GSM8K, 1),
    ("#### 72 clips", GSM8K, 1),
    ("#### $72.00", GSM8K, 1),
    ("#### 72\nAsk me 2 more.", GSM8K, 1),
    ("It was 72, less one.\n#### 71", "#### 72", 0),
    ("#### Step 1\nHalve 9 to get $\\boxed{4.5}$, not 3", "\\frac{9}{2}", 1),
    ("\\boxed{x + 1}", "Hence \\boxed{1 + x}.", 1),
    ("no idea", "7", 0),
    ("7", "", None),
    ("7", NAN, None),
    ("\\boxed{2}", ["3", "2"], 1),
    # Reasoning, and changes of mind.
    ("<think>Perhaps \\boxed{12}. No.</think> The total is \\boxed{15}.", "15", 1),
    ("<think>Perhaps \\boxed{15}.</think> The total is 12.", "15", 0),
    ("Perhaps \\boxed{15}.</think> The total is 12.", "15", 0),
    ("<think>It could be 15", "15", 0),
    ("<|channel|>analysis<|message|>15?<|end|><|channel|>final<|message|>12", "12", 1),
    ("\\boxed{4}, no wait, \\boxed{5}", "5", 1),
    ("\\boxed{4}, no wait, \\boxed{5}", "4", 0),
    ("$\\boxed{4}$ or $\\boxed{5}$", "5", 0),
    ("$\\boxed{4}$ and $\\boxed{5}$", "5, 4", 1),
    # Formulas without delimiters.
    ("#### 5\\sqrt{3}", "5\\sqrt{3}", 1),
    ("#### 5\\sqrt{3}", "\\sqrt{75}", 1),
    ("#### 5\\sqrt{3}", "5", 0),
    ("#### 5\\sqrt{3} metres", "5", 0),
    ("The side is 5\\sqrt{3}.", "5", 0),
    ("The side is 5\\sqrt{3}.", "5\\sqrt{3}", 1),
    ("The side is 5√3.", "5\\sqrt{3}", 1),
    ("The answer is 2x + 1.", "1", 0),
    ("The answer is 2x + 1.", "1+2x", 1),
    ("So x = 3.", "3", 1),
    ("The point is (1, 2).", "2", 0),
    ("<answer>2\\pi</answer>", "2\\pi", 1),
    ("<answer>2\\pi</answer>", "2", 0),
    ("<answer>2π</answer>", "2\\pi", 1),
    ("<answer>It is $\\frac{1}{2}$</answer>", "0.5", 1),
    ("\\boxed{90^\\circ}", "90", 1),
    ("\\boxed{5 \\text{ cm}}", "5", 1),
    ("\\boxed{\\$1{,}250}", "1250", 1),
    (
        "\\boxed{\\begin{pmatrix} 1 \\\\ 0.5 \\end{pmatrix}}",
        "\\begin{pmatrix}1\\\\1/2\\end{pmatrix}",
        1,
    ),
    ("\\boxed{(-\\infty, 3]}", "\\left(-\\infty,3\\right]", 1),
    ("The share is 50%.", "50%", 1),
    ("\\boxed{50\\%}", "0.5", 1),
    ("\\boxed{2xyz}", "2", 0),
    ("#### 3 and 4", "4", 0),
    ("#### 48 24", "72", 0),
    ("#### 30°", "30", 1),
    ("It costs \\$18.", "18", 1),
    ("#### 1,250", "1250", 1),
    # Small numbers.
    ("\\boxed{0.00000003}", "0.00000001", 0),
    ("\\boxed{0.00000003}", "0", 0),
    ("\\boxed{3 \\times 10^{-20}}", "2 \\times 10^{-20}", 0),
    ("\\boxed{1.6 \\times 10^{-19}}", 1.6e-19, 1),
    ("\\boxed{(1, 0.00000003)}", "(1, 0.00000001)", 0),
    ("\\boxed{0.00001}", 1e-05, 1),
    ("It is 1e-5.", "0.00001", 1),
    ("\\boxed{0.333333}", "\\frac{1}{3}", 1),
    # Words.
    ("\\boxed{sey}", "yes", 0),
    ("\\boxed{on}", "no", 0),
    ("\\boxed{\\text{Yes}}", "yes", 1),
    ("The answer is Evelyn.", "\\text{Evelyn}", 1),
    ("\\boxed{\\text{(B)}}", "B", 1),
    ("\\boxed{yx}", "xy", 1),
    ("\\boxed{qp}", "pq", 1),
    # Marks and letters that are part of the value.
    ("\\boxed{.5}", "5", 0),
    ("\\boxed{5!}", "5", 0),
    ("\\boxed{n!}", "n", 0),
    ("\\boxed{3 1/2}", "31/2", 0),
    ("\\boxed{1 2}", "12", 0),
    ("\\boxed{3t}", "3", 0),
    ("\\boxed{4s}", "4d", 0),
    ("\\boxed{5m}", "5", 1),
    ("\\boxed{4:30 \\text{ p.m.}}", "4:30 \\text{ a.m.}", 0),
    # Markdown's headings.
    ("So $\\boxed{14}$.\n\n#### 验证\n7*2=14", "14", 1),
    ("#### 1. $x > 0$\nThen 3+4=7.\n#### 2. $x < 0$\nNone.\nThe answer is 7.", "7", 1),
    ("#### 步骤 1\n3+4=7\n#### 步骤 2\n共 15", "2", 0),
]
CASES = {"exact_match": EXACT_MATCH, "last_word": LAST_WORD, "math": MATH}


@pytest.fixture(scope="module")
def scorers():
    return {name: make_scorer([name]) for name in CASES}


@pytest.mark.parametrize(
    ("name", "text", "answer", "expected"),
    [(name, *case) for name, cases in CASES.items() for case in cases],
)
def test_a_reply_gets_its_score(scorers, name, text, answer, expected):
    assert rewards_of(score(scorers[name], [text], answer=answer)) == [[expected]]


def test_a_completion_is_never_executed(scorers, tmp_path):
    code = f"open('{tmp_path / 'ran'}', 'w')"
    texts = [code, f"\\boxed{{{code}}}", f"#### {code}", f"$\\text{{{code}}}$"]
    assert rewards_of(score(scorers["math"], texts, answer="123456789")) == [[0] * 4]
    assert not (tmp_path / "ran").exists()


def test_they_are_public_and_import_no_large_library():
    program = (
        "import sys, nemo_like\n"
        "print(nemo_like.rewards.exact_match(completions=['4'], answer=[4]))\n"
        "print(nemo_like.rewards.last_word(completions=['It is 5.'], answer=[4]))\n"
        "print({'torch', 'numpy', 'sympy'} & sys.modules.keys())"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    assert printed.split() == ["[1.0]", "[0.0]", "set()"]
