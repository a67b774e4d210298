"""Batches give the bytes that the array's own library gives."""

import array
import ctypes
import mmap

import graphfuse
import numpy as np
import pytest
from protocols import DLPack, OldDLPack

NUMBERS = [np.dtype(code).name for code in "?bBhiqefdFD"]
VIEWS = {
    "whole": lambda a: a,
    "columns": lambda a: a.reshape(24, 10)[:, 3:8],
    "every third": lambda a: a.reshape(-1)[1::3],
    "one column": lambda a: a[:, :, 4],
    "middle axis": lambda a: a[:, 1:4],
    "last axis": lambda a: a[..., 2:9],
    "permuted": lambda a: a.swapaxes(0, 2),
    "transposed tile": lambda a: a.reshape(24, 10)[2:9, 1:5].T,
    "one element": lambda a: a[1, 2, 3, ...],
    "empty": lambda a: a[:, 2:2],
}


def noise(rng, shape, dtype):
    values = rng.integers(0, 2 if dtype == "bool" else 100, shape)
    return (values + 1j * values[::-1] if dtype.startswith("complex") else values).astype(dtype)


@pytest.mark.parametrize("dtype", NUMBERS)
def test_every_view_of_every_dtype(library, rng, dtype):
    value = {"b": True, "i": -3, "u": 201, "f": 0.1, "c": 0.1 - 7j}[np.dtype(dtype).kind]
    for name, view in VIEWS.items():
        start = [noise(rng, (4, 6, 10), dtype) for _ in range(4)]
        ours, theirs = [library.put(a) for a in start], [library.put(a) for a in start]
        a, b, c, d = map(view, ours)
        graphfuse.Batch().zero(a).fill(b, value).copy(c, d).run()
        a, b, c, d = map(view, theirs)
        a[...], b[...], c[...] = 0, value, d
        assert [library.get(a).tobytes() for a in ours] == [library.get(a).tobytes() for a in theirs], name


def test_every_dtype_of_pytorch(torch_on):
    torch, device = torch_on
    names = [*NUMBERS, "bfloat16", "uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2"]
    for dtype in (getattr(torch, name) for name in names):
        value = 0.3 if dtype.is_floating_point else 77
        filled, copied, wrapped = (torch.zeros(33, dtype=dtype, device=device) for _ in range(3))
        graphfuse.Batch().fill([filled, DLPack(wrapped)], value).copy(copied, DLPack(filled)).run()
        expected = torch.empty_like(filled).fill_(value).view(torch.uint8)
        assert all(torch.equal(a.view(torch.uint8), expected) for a in (filled, copied, wrapped)), dtype


def test_parameters_gradients_and_channels_last(torch_on):
    torch, device = torch_on
    live, saved = (torch.nn.Conv2d(3, 8, 3).to(device, memory_format=torch.channels_last) for _ in range(2))
    for parameter in live.parameters():
        parameter.grad = torch.ones_like(parameter)
    graphfuse.Batch().copy(saved.parameters(), live.parameters()).zero(p.grad for p in live.parameters()).run()
    assert all(torch.equal(a, b) and not b.grad.any() for a, b in zip(saved.parameters(), live.parameters()))


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("uint64", 2**64 - 2),
        (">f8", 0.1),
        ("S5", b"abc"),
        ("U3", "äö"),
        ("M8[s]", "2001-02-03"),
        ([("tag", "u1"), ("mass", "f8")], (3, 0.7)),
    ],
)
def test_dtypes_that_only_numpy_has(dtype, value):
    for view in VIEWS.values():
        ours, theirs, copied = np.zeros((3, 4, 6, 10), dtype)
        graphfuse.Batch().fill(view(ours), value).copy(view(copied), view(ours)).run()
        view(theirs)[...] = value
        assert ours.tobytes() == copied.tobytes() == theirs.tobytes()


def test_a_misaligned_field():
    records = np.ones(50, [("tag", "u1"), ("mass", "f8")])
    graphfuse.Batch().fill(records["mass"], 0.7).run()
    assert records.tolist() == [(1, 0.7)] * 50


def test_random_views_are_right_or_refused(rng):
    def view(a):
        return a[tuple(cuts)].transpose(order)

    refused = 0
    for _ in range(600):
        cuts = [
            slice(*[(None,), (None,), (1, 3), (2, 3), (None, None, 2), (None, None, -1)][i])
            for i in rng.integers(6, size=3)
        ]
        order = rng.permutation(3)
        start = rng.integers(1, 100, (3, 4, 4, 4)).astype(rng.choice(["u1", "f4", "c16"]))
        ours, theirs = start.copy(), start.copy()
        try:
            graphfuse.Batch().fill(view(ours[0]), 123).copy(view(ours[1]), view(ours[2])).run()
        except ValueError:
            # The bytes are rows exactly if all gaps between neighbouring elements are alike and evenly spread.
            places = np.sort(view(np.arange(64).reshape(4, 4, 4)), axis=None)
            runs = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
            assert len({len(run) for run in runs}) > 1 or len({*np.diff([run[0] for run in runs])}) > 1
            refused += 1
        else:
            view(theirs[0])[...], view(theirs[1])[...] = 123, view(theirs[2])
        assert np.array_equal(ours, theirs)
    assert 50 < refused < 400


def test_entries_take_effect_in_order_on_every_run(library, rng):
    theirs = rng.integers(0, 1000, 4000)
    ours, batch, steps = library.put(theirs), graphfuse.Batch(), []
    for value in range(200):
        size = int(rng.integers(1, 300))
        dst, src = (slice(start, start + size) for start in rng.integers(0, 4000 - size, 2).tolist())
        steps.append((dst, src if abs(dst.start - src.start) >= size and value % 4 else value))
        batch.fill(ours[dst], value) if steps[-1][1] is value else batch.copy(ours[dst], ours[src])
    for launch in (batch.run, batch.replay, batch.replay):
        ours += 1
        launch()
        theirs += 1
        for dst, src in steps:
            theirs[dst] = theirs[src] if isinstance(src, slice) else src
        assert np.array_equal(library.get(ours), theirs)


def test_independent_arrays_take_one_launch_and_none_before_run(library):
    arrays = [library.put(np.ones(size, "f4")) for size in range(1, 162)]
    batch = graphfuse.Batch().fill(arrays, list(range(161)))
    assert (len(batch), batch.launches, batch.device) == (161, 1, "cuda:0" if library.on_gpu else "cpu")
    assert library.get(arrays[7]).tolist() == [1] * 8
    batch.run()
    assert [library.get(a).tolist() for a in arrays] == [[i] * (i + 1) for i in range(161)]
    batch.zero(arrays[7]).run()
    assert library.get(arrays[7]).tolist() == [0] * 8


@pytest.mark.parametrize("wrap", [DLPack, OldDLPack])
def test_dlpack(library, wrap):
    a, b = library.put(np.arange(12.0).reshape(3, 4)), library.put(np.zeros((3, 2)))
    graphfuse.Batch().copy(wrap(b), wrap(a[:, 1:3])).fill(wrap(a[:, 0]), -0.5).run()
    assert library.get(b).tolist() == [[1, 2], [5, 6], [9, 10]]
    assert library.get(a)[:, :2].tolist() == [[-0.5, 1], [-0.5, 5], [-0.5, 9]]


def test_the_buffer_protocol():
    text, numbers, c, mapped = bytearray(b"......"), array.array("d", [1, 2]), (ctypes.c_int * 2)(), mmap.mmap(-1, 3)
    batch = graphfuse.Batch().fill(memoryview(text)[::2], ord("x")).fill([numbers, c], 7)
    batch.copy(mapped, b"abc").run()
    assert (text, numbers.tolist(), c[:], mapped[:]) == (b"x.x.x.", [7, 7], [7, 7], b"abc")


def test_a_value_as_bytes():
    a = np.zeros(3, "<u4")
    graphfuse.Batch().fill(a, b"\1\2\3\4").run()
    assert a.tolist() == [0x04030201] * 3


def test_nothing_to_do():
    a = np.arange(3)
    assert graphfuse.Batch().zero([]).zero(np.zeros(0)).launches == graphfuse.Batch().copy(a, a).launches == 0
    graphfuse.Batch().run()
