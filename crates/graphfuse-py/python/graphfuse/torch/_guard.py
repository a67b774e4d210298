"""Everything that is checked before a replay."""

from __future__ import annotations

from ._borrowed import Borrowed, StaleMemoryError
from ._neighbours import Member, Workspace


class Guard:
    def __init__(self, borrowed: Borrowed, member: Member, workspaces: list[Workspace]) -> None:
        self.borrowed, self.member, self._workspaces = borrowed, member, workspaces
        borrowed.seal()

    def check(self) -> None:
        self.borrowed.check()
        self.member.check()
        for workspace in self._workspaces:
            if workspace.is_lost:
                raise StaleMemoryError(
                    f"cuBLAS's workspace, which the graph captured at {self.member.line} uses, has been freed\n"
                    "help: capture again, after torch.compile has captured its own graphs"
                )
