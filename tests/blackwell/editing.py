"""Runs the Blackwell GEMMs with a line of their PTX changed."""

import re
from typing import NamedTuple

from blackwell.running import CTAS

from nvfp4_gemm import Simulator, compiler


class Edit(NamedTuple):
    """Rewrites the `index`th line that matches, among those after and before the first of two landmarks."""

    pattern: str
    replacement: str = ""
    index: int = 0
    after: str | None = None
    before: str | None = None

    def __call__(self, ptx):
        lines = ptx.splitlines()

        def matching(pattern):
            return [number for number, line in enumerate(lines) if re.search(pattern, line)]

        start = matching(self.after)[0] if self.after else -1
        stop = matching(self.before)[0] if self.before else len(lines)
        number = [number for number in matching(self.pattern) if start < number < stop][self.index]
        changed = re.sub(self.pattern, self.replacement, lines[number], count=1)
        assert changed != lines[number]
        return "\n".join([*lines[:number], changed, *lines[number + 1 :]])


class EditedSimulator(Simulator):
    """`edit` changes the PTX of whichever build of the GEMM is loaded."""

    def __init__(self, kernel, edit, seed=0, workers=1):
        super().__init__("sm_100a", seed=seed, sm_count=workers * CTAS[kernel])
        self._edit = edit

    def load(self, variant):
        if self._edit is None or variant.entry != "blackwell_gemm":
            return super().load(variant)
        return self.load_ptx(self._edit(compiler.load_ptx(variant, "sm_100a")), variant.entry)
