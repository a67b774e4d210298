"""Which of its pointers a Triton kernel writes through, by its Triton IR and a list of what is allowed in that."""

from __future__ import annotations

import collections
import functools
import re

_NAME = r"%[\w.$-]+(?:#\d+)?"
_LINE = re.compile(rf'(?:(?P<results>{_NAME}(?::\d+)?(?:, {_NAME}(?::\d+)?)*) = )?"?(?P<name>[\w.]+)"?(?P<rest>.*)')
_TEXT = re.compile(r'"(?:[^"\\]|\\.)*"')
_POINTER = "!tt.ptr"
_POINTER_TO_POINTER = re.compile(r"!tt\.ptr<[^>]*!tt\.ptr")

# A result points where the operands do.
_PASSING = re.compile(
    r"arith\.select|tt\.(addptr|splat|unsplat|broadcast|expand_dims|reshape|trans|bitcast|cat|join|split)"
)
_WRITING = re.compile(r"tt\.(store|atomic_rmw|atomic_cas)")
# These touch no memory, unless they are given a pointer.
_PLAIN = re.compile(
    r"(arith|math|ub)\.\w+|cf\.(cond_)?br|(gpu|ttg)\.barrier|llvm\.intr\.assume|tt\.(return|make_range|get_program_id"
    r"|get_num_programs|dot|dot_scaled|(reduce|scan|map_elementwise)(\.return)?|fp_to_fp|clampf|precise_\w+|mulhiui"
    r"|histogram|gather|assert|print)"
)
_PURE_IF_IT_SAYS_SO = re.compile(r"tt\.(extern_elementwise|elementwise_inline_asm)")


class UnknownError(Exception):
    """Says why what the kernel touches is not known."""


class _Region:
    """Its results' names, and the arguments that a loop hands from one pass to the next."""

    def __init__(self, name: str, results: list[str], carried: list[str]) -> None:
        self.name, self.results, self.carried = name, results, carried


def _results(text: str | None) -> list[str]:
    parts = (it.partition(":") for it in re.findall(rf"{_NAME}(?::\d+)?", text or ""))
    return [
        it for name, _, count in parts for it in ([f"{name}#{at}" for at in range(int(count))] if count else [name])
    ]


@functools.lru_cache(1024)
def written_pointers(ir: str) -> tuple[bool, ...]:
    """For each argument that is a pointer, whether the kernel may write through it. It may read through any."""
    lines = [it.strip() for it in ir.splitlines() if not it.startswith(("#", "module", "}"))]
    head, *body = [it for it in lines if it] or [""]
    if not head.startswith("tt.func"):
        raise UnknownError("its kernel has no Triton IR")
    if "tensordesc" in head:
        raise UnknownError("its Triton kernel takes a tensor descriptor")
    pointers = re.findall(rf"({_NAME}): !tt\.ptr", head)
    # A name may be used again in another region, which only adds to what it may point at.
    sources: dict[str, set[str]] = collections.defaultdict(set)
    regions = [_Region("tt.func", [], [])]
    read: list[str] = []
    written: list[str] = []
    for line in body:
        if _POINTER_TO_POINTER.search(line):
            raise UnknownError("its Triton kernel loads a pointer, or stores one")
        if line.startswith(("^", "}")):
            if line.startswith("^") and _POINTER in line:
                raise UnknownError("its Triton kernel hands a pointer to a block")
            if line.startswith("}") and not line.endswith("{"):
                regions.pop()
            continue
        if not (parts := _LINE.fullmatch(line)):
            raise UnknownError("its Triton IR has an unknown form")
        name, results, rest = parts["name"], _results(parts["results"]), _TEXT.sub("", parts["rest"])
        operands, carried = re.findall(_NAME, rest), re.findall(rf"({_NAME}) = ({_NAME})", rest)
        if name == "scf.for":
            carried = carried[1:]
            for (inner, first), result in zip(carried, results, strict=True):
                sources[inner].add(first)
                sources[result].add(first)
        elif name == "scf.yield":
            for targets in (regions[-1].results, regions[-1].carried):
                for target, value in zip(targets, operands):
                    sources[target].add(value)
        elif name in ("scf.while", "scf.condition") and _POINTER in rest:
            raise UnknownError("its Triton kernel has a `while` loop over pointers")
        elif name == "tt.load" or _WRITING.fullmatch(name):
            if any(it.name == "scf.while" for it in regions) and name != "tt.store":
                raise UnknownError("its Triton kernel reads memory in a `while` loop, which may wait for another block")
            (read if name == "tt.load" else written).append(operands[0])
        elif _PASSING.fullmatch(name):
            for result in results:
                sources[result].update(operands)
        elif name in ("tt.int_to_ptr", "tt.ptr_to_int"):
            raise UnknownError("its Triton kernel turns an integer into a pointer, or back")
        elif _PURE_IF_IT_SAYS_SO.fullmatch(name) and "pure = true" not in rest:
            raise UnknownError("its Triton kernel has assembly or a call that is not pure")
        elif name not in ("scf.if", "scf.while", "scf.condition") and (
            _POINTER in rest or not (_PLAIN.fullmatch(name) or _PURE_IF_IT_SAYS_SO.fullmatch(name))
        ):
            raise UnknownError(f"its Triton kernel uses {name}")
        if line.endswith("{"):
            regions.append(_Region(name, results, [it[0] for it in carried]))

    def roots(values: list[str]) -> set[str]:
        found, new = set(values), list(values)
        while new:
            more = sources[new.pop()] - found
            new += more
            found |= more
        return found.intersection(pointers)

    if not all(roots([it]) for it in {*read, *written}):
        raise UnknownError("its Triton kernel uses a pointer that is none of its arguments")
    changed = roots(written)
    return tuple(it in changed for it in pointers)
