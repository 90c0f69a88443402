import re
from pathlib import Path

MANUAL = Path(__file__).parents[2] / "docs" / "metal.md"


def test_the_examples_run_and_print_what_the_manual_says(capsys):
    code = "\n".join(re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.S))
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"# (.*)", code)
