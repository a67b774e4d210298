"""Seeded random batches against NumPy's own assignment, with every byte that no view names left alone."""

import graphfuse
import numpy as np
import pytest
from protocols import CudaInterface

TRIPLE = np.dtype([("a", "u4"), ("b", "u4"), ("c", "u4")])
PADDED = np.dtype([("flag", "?"), ("x", "f8"), ("n", "i2")], align=True)
RECORDS = [
    TRIPLE,
    TRIPLE[["a", "c"]],
    TRIPLE[["b"]],
    PADDED,
    np.dtype([("u", "u1"), ("v", "f4"), ("w", "?")]),
    np.dtype([("inner", PADDED), ("z", ">i2")], align=True),
    np.dtype({"names": ["many"], "formats": [(PADDED, (2,))], "offsets": [3], "itemsize": 53}),
]
PLAIN = [
    *map(
        np.dtype,
        ["?", "i1", "u1", "i2", ">u2", "i4", "u8", "f2", "f4", ">f8", "c8", "c16", "S3", "U2", "M8[s]", "m8[ms]"],
    )
]
SHAPE = (6, 5)
VIEWS = [
    lambda a: a,
    lambda a: a.T,
    lambda a: a[::-1, ::-1],
    lambda a: a[1:4],
    lambda a: a[::2],
    lambda a: a[:, 1:3],
    lambda a: a[1::2, 2],
    lambda a: a[3, ::2],
    lambda a: a[2, 2, ...],
    lambda a: a[:0],
]
SEQUENCES = [list, tuple, iter, lambda values: dict(enumerate(values)).values()]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def scalar(rng, dtype):
    """A value that `dtype` can take, in one of the forms that people write."""
    if dtype.subdtype:
        return [scalar(rng, dtype.subdtype[0]) for _ in range(dtype.shape[0])]
    if dtype.names:
        return tuple(scalar(rng, dtype[name]) for name in dtype.names)
    number = int(rng.integers(2 if dtype.kind == "b" else 100))
    if dtype.kind in "SU":
        return str(number)
    forms = [int] if dtype.kind in "Mm" else [int, float, bool, np.uint8, np.float32, np.array]
    return pick(rng, forms)(number)


def assign(dst, src):
    """Field by field, since NumPy may take a record's padding along."""
    if dst.dtype.names is None:
        dst[...] = src
    for name in dst.dtype.names or ():
        assign(dst[name], src[name])


def halves(memory, dtype, offset):
    """Two arrays that share no byte."""
    return np.ndarray((2, *SHAPE), dtype, memory, offset)


def check_random_batch(seed, put, get, show):
    rng = np.random.default_rng(seed)
    dtype, offset = pick(rng, RECORDS + PLAIN), pick(rng, [0, 0, 1, 4])
    expected = rng.integers(2, size=2 * np.prod(SHAPE) * dtype.itemsize + 8, dtype="u1")
    start, batch = expected.copy(), graphfuse.Batch()
    memory = put(start)

    def given(view):
        """The same view of the memory under test."""
        at = view.__array_interface__["data"][0] - expected.ctypes.data if view.size else 0
        return show(memory, np.ndarray(view.shape, dtype, start, at, view.strides), at)

    model = halves(expected, dtype, offset)
    for _ in range(6):
        views = [pick(rng, VIEWS)(pick(rng, model)) for _ in range(rng.integers(1, 4))]
        arrays, verb = [*map(given, views)], pick(rng, ["zero", "fill", "fill each", "copy"])
        if verb == "copy":
            view, side = pick(rng, VIEWS), rng.integers(2)
            batch.copy(given(view(model[side])), given(view(model[1 - side])))
            assign(view(model[side]), view(model[1 - side]))
            continue
        values = [np.zeros((), dtype)] * len(views)
        if verb == "zero":
            batch.zero(arrays)
        elif verb == "fill":
            values = [scalar(rng, dtype)] * len(views)
            batch.fill(arrays, values[0])
        else:
            values = [scalar(rng, dtype) for _ in views]
            batch.fill(arrays, pick(rng, SEQUENCES)(values))
        for view, value in zip(views, values):
            element = np.zeros((), dtype)
            element[()] = value
            assign(view, element)
    batch.run()
    graphfuse.synchronize()
    assert get(memory).tobytes() == expected.tobytes(), (seed, dtype)


def test_random_batches_on_the_host():
    def show(memory, view, at):
        return np.ndarray(view.shape, view.dtype, memory, at, view.strides)

    for seed in range(1500):
        check_random_batch(seed, np.array, np.array, show)


def test_random_batches_on_a_gpu(cupy):
    def show(memory, view, at):
        layout = {key: view.__array_interface__[key] for key in ("shape", "typestr", "descr")}
        return CudaInterface(memory, **layout, strides=view.strides, data=(memory.data.ptr + at, False))

    for seed in range(300):
        check_random_batch(seed, cupy.array, cupy.asnumpy, show)


def test_a_field_that_a_view_leaves_out_is_not_written():
    records = np.ones(12, "u4").view(TRIPLE)
    some = records[["a", "c"]]
    graphfuse.Batch().zero(some).run()
    assert records.tolist() == [(0, 1, 0)] * 4
    for call in (lambda: graphfuse.BlockCopy(some), lambda: graphfuse.Batch().add([], memory=some)):
        with pytest.raises(ValueError, match="leaves out some bytes"):
            call()
    graphfuse.BlockCopy(np.zeros((4, 2), PADDED)[1:]).run([(0, 1)])


@pytest.mark.parametrize("values", [(False, True), range(2), np.array([False, True]), iter([0, 1])], ids=type)
def test_any_sequence_of_values_acts_as_the_list(values):
    a, b = np.ones(3, bool), np.zeros(3, bool)
    graphfuse.Batch().fill([a, b], values).run()
    assert (a.tolist(), b.tolist()) == ([False] * 3, [True] * 3)


def test_a_tensor_of_values_acts_as_the_list(torch_on):
    torch, device = torch_on
    rows = torch.ones(2, 3, dtype=torch.bool, device=device)
    graphfuse.Batch().fill(list(rows), torch.tensor([False, True])).run()
    assert rows.tolist() == [[False] * 3, [True] * 3]


@pytest.mark.parametrize("value", [(False, False), [[False]], [(0,)], {False}, {0: 0}, object(), [np.zeros(2)]])
def test_one_value_is_a_scalar(value):
    with pytest.raises((TypeError, ValueError), match="help: "):
        graphfuse.Batch().fill(np.ones(2, bool), value)


def test_a_tuple_that_fits_a_record_is_one_value():
    rows = np.zeros((2, 1), [("x", "?"), ("y", "?")])
    graphfuse.Batch().fill(list(rows), (True, False)).run()
    assert rows.tolist() == [[(True, False)]] * 2
    graphfuse.Batch().fill(list(rows), ((False, False), (False, True))).run()
    assert rows.tolist() == [[(False, False)], [(False, True)]]


def test_columns_that_step_over_rows_take_one_launch(library):
    a = library.put(np.ones((8, 10_000), "f4"))
    batch = graphfuse.Batch().zero(a[:: 1 + i % 2, i] for i in range(10_000))
    assert batch.launches == 1
    batch.run()
    assert library.get(a)[:2, :4].tolist() == [[0, 0, 0, 0], [0, 1, 0, 1]]


def test_a_fence_costs_a_launch_and_changes_no_byte(library):
    src, dst, flag = (library.put(np.full(100, value)) for value in (7, 0, 0))
    batch = graphfuse.Batch().fence().copy(dst, src).fence().fill(flag, 1)
    batch.replay()
    assert (batch.launches, len(batch), library.get(dst)[-1], library.get(flag)[-1]) == (2, 2, 7, 1)
