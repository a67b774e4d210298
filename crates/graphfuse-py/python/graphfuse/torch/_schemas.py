"""What an operator does to its arguments: by its schema, by what is known of it, or as the user declares."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Iterable
from typing import Any

import torch

from .._errors import invalid, type_name, wrong_type

# Batch norm, RReLU and cuDNN's recurrent layers write these without saying so.
_SECRETLY_WRITTEN = re.compile(r"running_|reserve|noise|dropout_state|workspace")
# cuSOLVER, cuSPARSE, cuFFT and MAGMA keep state in handles and plans that all their calls share.
_STATEFUL = re.compile(r"linalg_(?!vector_norm|cross)|fft|sparse|cslt|cholesky|triangular_solve|geqrf|ormqr|^_?lu_")
# These mostly call other operators, which tell more: which tensor each kernel is for, or that it only fills or copies.
_WRAPPERS = re.compile(
    r"_foreach_.*|(new_)?(zeros|ones|full)(_like)?|zero_|scalar_tensor|clone|_to_copy|(slice|select)_backward"
    r"|constant_pad_nd"
)
_FOREIGN = "it is another library's operator, which has not been declared"

_declared: dict[str, frozenset[str]] = {}
_known: dict[str, Schema] = {}


@dataclasses.dataclass(frozen=True, slots=True)
class Schema:
    name: str
    operator: Any
    is_wrapper: bool
    returns_argument: bool
    doubt: str | None
    tensors: tuple[tuple[int, str, bool], ...]
    """The place and name of each argument that may hold tensors, and whether they are written."""
    plain: tuple[int, ...]
    """The places of the arguments that are one tensor, for which PyTorch may pass a number."""


def declare(operator: Any, *, writes: Iterable[str] = ()) -> None:
    """Vouches for another library's operator, such as `torch.ops.mylib.rope`, so that it is no barrier.

    Its kernels must touch only its tensor arguments, its results and memory that it allocates from PyTorch. They write
    only the arguments that its schema says, or that `writes` names. They wait for no other kernel or process.
    `CUDAGraph.verify` tests that.
    """
    operator = getattr(operator, "_opoverload", operator)
    if isinstance(operator, torch._ops.OpOverloadPacket):
        schemas = [getattr(operator, name)._schema for name in operator.overloads()]
    elif isinstance(operator, torch._ops.OpOverload):
        schemas = [operator._schema]
    else:
        raise wrong_type(
            f"operator is {type_name(operator)}, and not one of PyTorch's dispatcher",
            "pass one from torch.ops, or put the call inside graphfuse.torch.accesses",
        )
    written = frozenset([writes] if isinstance(writes, str) else writes)
    names = {it.name for schema in schemas for it in schema.arguments if "Tensor" in str(it.type)}
    if unknown := written - names:
        raise invalid(
            f"{schemas[0].name} has no tensor argument {min(map(repr, unknown))}",
            f"writes takes names from {', '.join(sorted(names))}",
        )
    _declared.update({f"{it.name}.{it.overload_name}": written for it in schemas})
    _known.clear()


def may_launch(name: str) -> bool:
    """Not if it is a view, or only calls other operators. Whatever it launches all the same is a barrier."""
    if name.startswith("graphfuse::"):
        # Our own launches tell the tracer themselves.
        return False
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    if has_kernel("CompositeImplicitAutograd") and not has_kernel("CUDA"):
        return False
    if not name.startswith("aten::") or not has_kernel("ADInplaceOrView"):
        return True
    results = torch._C._get_schema(*name.partition(".")[::2]).returns
    return not results or results[0].alias_info is None or bool(results[0].alias_info.is_write)


def schema_of(name: str) -> Schema:
    """`name` is the dispatcher's, such as `aten::add.Tensor`."""
    if known := _known.get(name):
        return known
    (library, _, rest), operators = name.partition("::"), torch.ops
    packet, _, overload = rest.partition(".")
    schema = _read(getattr(getattr(getattr(operators, library), packet), overload or "default"))
    # Other libraries' operators may be defined anew.
    return _known.setdefault(name, schema) if library == "aten" else schema


def _read(operator: Any) -> Schema:
    schema = operator._schema
    library, _, name = schema.name.partition("::")
    declared, is_aten = _declared.get(f"{schema.name}.{schema.overload_name}"), library == "aten"
    doubt = None
    if declared is None and not is_aten:
        doubt = _FOREIGN
    elif declared is None and _STATEFUL.search(name):
        doubt = "its library keeps state of its own"

    def is_written(argument: Any) -> bool:
        is_admitted = argument.alias_info is not None and argument.alias_info.is_write
        return is_admitted or argument.name in (declared or ()) or bool(_SECRETLY_WRITTEN.match(argument.name))

    arguments = list(enumerate(schema.arguments))
    return Schema(
        name=schema.name,
        operator=operator,
        is_wrapper=is_aten and bool(_WRAPPERS.fullmatch(name)),
        returns_argument=any(it.alias_info for it in schema.returns),
        doubt=doubt,
        tensors=tuple((at, it.name, is_written(it)) for at, it in arguments if "Tensor" in str(it.type)),
        plain=tuple(at for at, it in arguments if str(it.type) == "Tensor" and not it.kwarg_only),
    )
