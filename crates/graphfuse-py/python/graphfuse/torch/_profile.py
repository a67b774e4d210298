"""Where the time of one replay goes."""

from __future__ import annotations

import json
import os
from typing import Any

from .. import _native


class Profile:
    """Each node's time, the critical path, and the time lost in gaps. Print it for the longest operators and lines.

    All times are microseconds.
    """

    launch_us: float
    """A launch that is not being profiled."""
    gaps_us: float
    """The part of that in which no node of the critical path runs."""
    nodes: list[dict[str, Any]]
    """Each one's `name`, `line`, `function`, `node`, `start_us`, `time_us` and `branch`, in the order of their starts."""
    critical_path: list[dict[str, Any]]
    """Those of them that decide how long the launch takes."""
    by_operator: list[dict[str, Any]]
    """Each one's `name`, `nodes`, `time_us` and `critical_us`, the longest first."""
    by_line: list[dict[str, Any]]
    """The same for each line of Python."""

    def __init__(self, text: str, facts: str, trace: str) -> None:
        self._text, self._facts, self._trace = text, facts, trace
        found = self.to_dict()
        self.launch_us, self.gaps_us, self.nodes = found["launch_us"], found["gaps_us"], found["nodes"]
        self.by_operator, self.by_line = found["by_operator"], found["by_line"]
        self.critical_path = [it for it in self.nodes if it["branch"] == 0]

    def to_dict(self) -> dict[str, Any]:
        """All of it, with the same for the graph as it was captured under `"before"`."""
        facts: dict[str, Any] = json.loads(self._facts)
        return facts

    def export_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the timeline, before and after, as a JSON trace that Perfetto opens."""
        _native.write_whole(os.fspath(path), self._trace)

    def __repr__(self) -> str:
        return self._text.rstrip()
