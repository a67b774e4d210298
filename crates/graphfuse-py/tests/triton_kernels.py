"""Triton kernels for the tests. Each has pointers to 64 floats, and then a number."""

import triton
import triton.language as tl


@triton.jit
def scale(x, y, n):
    at = tl.arange(0, 64)
    tl.store(y + at, tl.sin(tl.load(x + at, at < n, 0.0)) + tl.sum(tl.load(x + at)) / 64)


@triton.jit
def walk(x, y, z, w, n):
    """Its pointers pass through a loop and a branch."""
    if tl.program_id(0) > n:
        return
    source, target, total = x + tl.arange(0, 8), y + tl.arange(0, 8), tl.zeros([8], tl.float32)
    for _ in range(n // 16):
        total += tl.load(source) + tl.load(w)
        source, target = source + 8, target + 8
    if n > 100:
        target = z + tl.arange(0, 8)
    count = 0
    while count < n:
        count += 2
    tl.store(target, tl.cumsum(total, 0) + count)


@triton.jit
def swap(x, y, z, n):
    """Only a second pass writes to `x`."""
    first, second = x, y
    for _ in range(n):
        tl.store(second, tl.load(z))
        first, second = second, first


@triton.jit
def add_atomically(x, y, n):
    tl.atomic_add(y.to(tl.pointer_type(tl.int32)), tl.load(x).to(tl.int32) + n)


@triton.jit
def store_through_a_table(x, y, n):
    tl.store(tl.load(x.to(tl.pointer_type(tl.int64))).to(tl.pointer_type(tl.float32)), tl.load(y))


@triton.jit
def wait_for_a_flag(x, y, n):
    while tl.load(x, volatile=True) < n:
        pass
    tl.store(y, 1.0)


@triton.jit
def read_the_clock(x, y, n):
    tl.store(y, tl.inline_asm_elementwise("mov.u32 $0, %clock;", "=r", [], tl.int32, False, 1).to(tl.float32))


@triton.jit(noinline=True)
def clear(x):
    tl.store(x, 0.0)


@triton.jit
def call_a_function(x, y, n):
    clear(x)
