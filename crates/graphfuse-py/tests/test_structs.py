"""The descriptor structs, their buffers, and batches of them."""

import struct
import weakref

import graphfuse
import numpy as np
import pytest
from graphfuse import CUDA_MEMSET_NODE_PARAMS as Fill
from graphfuse import CopyParams, StructBuffer


def address(array):
    return array.data_ptr() if hasattr(array, "data_ptr") else getattr(array.data, "ptr", None) or array.ctypes.data


def numbered(count):
    buffer = Fill.buffer(count)
    buffer.array["value"] = range(count)
    return buffer


def values(buffer):
    return [fill.value for fill in buffer]


def test_the_layout_is_the_drivers():
    assert (Fill.SIZEOF, Fill.ALIGNOF, CopyParams.SIZEOF) == (40, 8, 48)
    assert [Fill.DST, Fill.PITCH, Fill.VALUE, Fill.ELEMENT_SIZE, Fill.WIDTH, Fill.HEIGHT] == [0, 8, 16, 20, 24, 32]
    assert bytes(Fill(1, 2, 3, 4, 5, 6)) == np.array((1, 2, 3, 4, 5, 6), Fill.dtype).tobytes()
    assert bytes(Fill(1, 2, 3, height=6)) == struct.pack("QQIIQQ", 1, 2, 3, 0, 0, 6)


def test_a_field_takes_only_what_fits():
    fill = Fill(width=3)
    for error, fields in [
        (ValueError, {"value": 1 << 32}),
        (ValueError, {"dst": -1}),
        (TypeError, {"value": 0.5}),
        (AttributeError, {"elementSize": 4}),
    ]:
        with pytest.raises(error, match="help: "):
            fill.set(height=1, **fields)
        with pytest.raises(error):
            setattr(fill, *fields.popitem())
    with pytest.raises(TypeError, match="more than one value"):
        fill.set(1, dst=2)
    assert fill == Fill(width=3) != Fill()
    fill.clear()
    assert fill == Fill()


def test_structs_the_array_and_the_container_are_one_memory():
    container = np.zeros(16, "u8")
    watch, buffer = weakref.ref(container), StructBuffer(Fill, container)
    buffer[1].width = 7
    np.asarray(buffer)["height"] = [1, 2, 3]
    buffer[0] = Fill(dst=9)
    assert container.tolist() == [9, 0, 0, 0, 0, 0, 0, 0, 7, 2, 0, 0, 0, 0, 3, 0]
    last = buffer[-1]
    assert (buffer.capacity, last.address) == (3, buffer.address + 80)
    del container, buffer
    assert watch() is not None and last.height == 3


def test_position_limit_and_mark():
    buffer = numbered(6)
    assert (buffer.get().value, buffer.mark().get().value, values(buffer.reset())) == (0, 1, [1, 2, 3, 4, 5])
    buffer.limit = 4
    part, twin = buffer.slice(), buffer.duplicate()
    assert (part.position, part.capacity, values(part)) == (0, 3, [1, 2, 3])
    assert values(buffer.compact().put(Fill(value=9)).put(numbered(2)).flip()) == [1, 2, 3, 9, 0, 1]
    assert (values(twin.reset()), values(twin.rewind()), len(twin.clear())) == ([2, 3, 9], [1, 2, 3, 9], 6)
    buffer.position = 5
    buffer.mark().limit = 2
    assert buffer.position == 2
    with pytest.raises(ValueError, match="no mark"):
        buffer.reset()


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "position is 4, but the limit is 3", lambda b: setattr(b, "position", 4)),
        (ValueError, "limit is -1, but the capacity is 3", lambda b: setattr(b, "limit", -1)),
        (IndexError, "none at 3", lambda b: b[3]),
        (TypeError, r"buffer's \.array", lambda b: b["dst"]),
        (IndexError, "3 structs left .* needs 4", lambda b: b.put(Fill.buffer(4))),
        (TypeError, "holds CUDA_MEMSET_NODE_PARAMS", lambda b: b.put(CopyParams())),
        (ValueError, "capacity is -1", lambda b: Fill.buffer(-1)),
        (ValueError, "read-only", lambda b: StructBuffer(Fill, bytes(40))),
        (ValueError, "3 bytes past a multiple of 8", lambda b: StructBuffer(Fill, np.zeros(9, "u8").view("u1")[3:])),
    ],
)
def test_a_refusal_leaves_the_buffer_as_it_was(error, message, call):
    buffer = numbered(3)
    with pytest.raises(error, match=message):
        call(buffer)
    assert values(buffer) == [0, 1, 2]


def test_a_million_descriptors_without_a_loop(library):
    count = 1_000_000
    pool, fills = library.put(np.full(2 * count, -1, "i4")), Fill.buffer(count)
    fills.array[:] = (0, 0, 0, 4, 1, 1)
    fills.array["dst"], fills.array["value"] = address(pool) + 8 * np.arange(count), np.arange(count)
    batch = graphfuse.Batch().add(fills, memory=pool)
    batch.run()
    assert (len(batch), batch.launches) == (count, 1)
    assert np.array_equal(library.get(pool).reshape(-1, 2).T, [np.arange(count), np.full(count, -1)])


def test_descriptors_and_arrays_in_order(library):
    a, b = library.put(np.arange(8, dtype="u1")), library.put(np.zeros(8, "u1"))
    fills = Fill.buffer(9).put(Fill(address(a), 4, 0x0909, 2, 1, 2)).flip()
    copy = CopyParams(dst=address(b), dst_pitch=3, src=address(a) + 1, src_pitch=4, width=2, height=2)
    graphfuse.Batch().add(fills, a).add([copy], [a, b]).zero(a[:4]).run()
    assert (library.get(a).tolist(), library.get(b).tolist()) == ([0, 0, 0, 0, 9, 9, 6, 7], [9, 2, 0, 9, 6, 0, 0, 0])


def test_a_bad_descriptor_is_named():
    pool, other, frozen = np.ones(16, "u4"), np.ones(16, "u4"), np.frombuffer(bytes(64), "u4")
    good, batch = Fill(address(pool), 0, 0, 4, 16, 1), graphfuse.Batch().fill(other, 1)
    for message, change in [
        ("element_size is 8", {"element_size": 8}),
        ("pitch counts bytes", {"width": 4, "pitch": 4, "height": 2}),
        ("the array at", {"width": 17}),
        ("no writable array of `memory`", {"dst": address(other)}),
        ("no writable array of `memory`", {"dst": address(frozen)}),
    ]:
        with pytest.raises(ValueError, match=rf"(?s)descriptors\[1\]: .*{message}"):
            batch.add([good, Fill.from_buffer_copy(good).set(**change)], [pool, frozen])
    with pytest.raises(ValueError, match="overlaps src"):
        batch.add(CopyParams(address(pool), 0, address(pool) + 1, 0, 2, 1), pool)
    with pytest.raises(ValueError, match="has gaps"):
        batch.add(good, pool[::2])
    with pytest.raises(TypeError, match="not all"):
        batch.add([good, CopyParams()], pool)
    batch.run()
    assert len(batch) == 1 and pool.all()
