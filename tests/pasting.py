"""Follows the instructions that `memrepro fit` prints, as a user would."""

import ast
import re
import textwrap
from dataclasses import dataclass, field

_INSTRUCTION = re.compile(r"^ *\w+: (.*):\n((?: {4,}.*\n|\n)+)", re.M)


@dataclass
class PastedScript:
    source: str
    params: dict = field(default_factory=dict)
    flags: list = field(default_factory=list)
    ranks: int | None = None


def paste_edits(source, output):
    """Apply the instructions in `output` to `source`. Line numbers refer to the original."""
    lines = source.splitlines(keepends=True)
    before, after, script = [""] * len(lines), [""] * len(lines), PastedScript(source)
    statements = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)]
    arguments = {}
    for instruction, block in _INSTRUCTION.findall(output + "\n"):
        code = textwrap.dedent(block).strip()
        if match := re.fullmatch(r"in .*, (before|after) line (\d+), add", instruction):
            number, is_after = int(match[2]), match[1] == "after"
            matching = [s for s in statements if number == (s.end_lineno if is_after else s.lineno)]
            indentation = " " * (matching[-1].col_offset if matching else 0)
            (after if is_after else before)[number - 1] += textwrap.indent(f"{code}\n", indentation)
        elif match := re.fullmatch(r"in .*, line (\d+), replace (.*) by", instruction):
            index = int(match[1]) - 1
            assert match[2] in lines[index]
            lines[index] = lines[index].replace(match[2], code)
        elif match := re.fullmatch(r"in .*, line (\d+), pass to (.*)", instruction):
            keywords = ast.parse(f"f({code})").body[0].value.keywords
            arguments.setdefault((int(match[1]), match[2]), []).extend(keywords)
        elif instruction == "set the parameter":
            script.params.update([code.split("=")])
        elif instruction == "add to the script's arguments":
            script.flags += code.split()
        else:
            assert instruction == "start the script with"
            script.ranks = int(code.removeprefix("torchrun --nproc-per-node "))
    for (number, callee), keywords in arguments.items():
        _set_keywords(lines, number, callee, keywords)
    script.source = "".join(map("".join, zip(before, lines, after, strict=True)))
    return script


def _set_keywords(lines, number, callee, keywords):
    """Rewrite the call in `lines`, and keep the number of lines."""
    [call] = [
        node
        for node in ast.walk(ast.parse("".join(lines)))
        if isinstance(node, ast.Call) and node.lineno == number and ast.unparse(node.func) == callee
    ]
    call.keywords = [
        *{keyword.arg or id(keyword): keyword for keyword in call.keywords + keywords}.values()
    ]
    first, last = call.lineno - 1, call.end_lineno - 1
    text = lines[first][: call.col_offset] + ast.unparse(call) + lines[last][call.end_col_offset :]
    lines[first : last + 1] = [text] + ["\n"] * (last - first)
