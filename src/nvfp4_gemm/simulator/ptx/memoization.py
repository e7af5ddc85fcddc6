"""Reuses the results of long stretches of arithmetic.

The warps of a grid repeat one another: they derive the same addresses, and tiles that share weights
decode the same bytes. A stretch that never mentions `warp` depends on its input values alone.
"""

import re
from itertools import groupby

_VARIABLE = re.compile(r"\br\d+\b|\blanes\b")
_ASSIGNMENT = re.compile(r"((?:r\d+|_)(?:, ?(?:r\d+|_)?)*) = (.*)")
_HAS_CONTEXT = re.compile(r"\b(?:warp|guard|holds|loaded|registers)\b")
_FEWEST_OPERATIONS = 6


def _is_pure(line: str) -> bool:
    return bool(_ASSIGNMENT.fullmatch(line)) and not _HAS_CONTEXT.search(line)


def memoized(lines: list[str], name: str) -> list[str]:
    """Return a block's statements with such stretches looked up first. `name` is unique to the block."""
    last_mention = {
        variable: index for index, line in enumerate(lines) for variable in _VARIABLE.findall(line)
    }
    result, stop = [], 0
    for is_pure, group in groupby(lines, _is_pure):
        stretch = list(group)
        stop += len(stretch)
        inputs: dict[str, None] = {}
        written: dict[str, None] = {}
        operations = 0
        for line in stretch if is_pure else ():
            targets, expression = line.split(" = ", 1)
            inputs |= {
                variable: None for variable in _VARIABLE.findall(expression) if variable not in written
            }
            written |= dict.fromkeys(_VARIABLE.findall(targets))
            operations += not expression.isalnum()
        outputs = "".join(f"{variable}, " for variable in written if last_mention[variable] >= stop)
        if operations < _FEWEST_OPERATIONS or not outputs:
            result += stretch
            continue
        contents = "".join(f"{v} if type({v}) is int else {v}.tobytes(), " for v in inputs)
        result += [
            f"key = ('{name}.{stop}', {contents})",
            "if found := warp.launch.memo.get(key):",
            f"    {outputs} = found",
            "else:",
            *(f"    {line}" for line in stretch),
            f"    warp.launch.remember(key, ({outputs}))",
        ]
    return result
