"""Noticing memory that a program has left behind, on the CPU, where a set of addresses stands for the allocator."""

import gc
import weakref

import pytest

torch = pytest.importorskip("torch")

from graphfuse._pools import Segments
from graphfuse.torch import StaleMemoryError, _borrowed
from graphfuse.torch._allocator import Allocator
from graphfuse.torch._borrowed import Borrowed, Use
from graphfuse.torch._neighbours import Member


@pytest.fixture(params=["by fields", "by asking"], autouse=True)
def way(request, monkeypatch):
    assert _borrowed._count_offset() and len(_borrowed._place_offsets()) == 2
    if request.param == "by asking":
        monkeypatch.setattr(_borrowed, "_count_offset", lambda: None)


def borrowing(*tensors, pool=(0, 0), own_pool=None):
    borrowed = Borrowed(Segments([{"address": 0, "total_size": 1 << 62, "segment_pool_id": pool}]), own_pool)
    for tensor in tensors:
        borrowed.note(tensor, "aten::mm", "at model.py:3")
    borrowed.check()
    return borrowed


CHANGES = {
    "dropped or replaced": [lambda it: it.clear(), lambda it: it.update(x=torch.ones(4, 3))],
    "given other memory": [
        lambda it: setattr(it["x"], "data", it["x"].data.clone()),
        lambda it: it["x"].set_(torch.ones(4, 3)),
        lambda it: (it.update(old=it["x"].data), setattr(it["x"], "data", torch.ones(4, 3))),
        lambda it: it["x"].as_strided_((2,), (1,), 5),
    ],
    "resized or moved": [
        lambda it: it["x"].resize_(120),
        lambda it: it["x"].untyped_storage().resize_(0),
        lambda it: it["x"].share_memory_(),
    ],
}


@pytest.mark.parametrize(("cause", "change"), [(cause, it) for cause, changes in CHANGES.items() for it in changes])
def test_each_way_to_leave_memory_behind_is_named(cause, change):
    names = {"x": torch.ones(4, 3)}
    borrowed, storage = borrowing(names["x"].t()[1:]), weakref.ref(names["x"].untyped_storage())
    change(names)
    use = r"shape \(4, 3\) and dtype torch.float32, which aten::mm uses at model.py:3"
    for _ in range(2):
        with pytest.raises(StaleMemoryError, match=f"{use}, .*{cause}.*\nhelp: "):
            borrowed.check()
    assert storage() is not None
    borrowed.accept_dropped()
    if cause == "resized or moved":
        pytest.raises(StaleMemoryError, borrowed.check)
    else:
        borrowed.check()


def test_correct_programs_raise_nothing_and_accepting_covers_only_the_past():
    model, x, constant = torch.nn.Linear(3, 3), torch.ones(4, 3), torch.ones(2)
    borrowed = borrowing(model.weight.t(), model.bias.data, x.detach(), x[0], constant, torch.from_numpy(x.numpy()))
    del constant
    borrowed.accept_dropped()
    model.load_state_dict(torch.nn.Linear(3, 3).state_dict())
    model(x.copy_(x * 2)).sum().backward()
    model.float().to("cpu")
    gc.collect()
    borrowed.check()
    model.double()
    with pytest.raises(StaleMemoryError, match=r"shape \(3, 3\)"):
        borrowed.check()


def test_the_parts_of_a_sparse_tensor_are_watched():
    matrix = torch.eye(3).to_sparse_csr()
    borrowed = borrowing(matrix)
    del matrix
    pytest.raises(StaleMemoryError, borrowed.check)


def test_another_graphs_output_is_held_unless_the_pool_is_shared():
    for own_pool in (None, (1, 0)):
        output = torch.ones(3)
        borrowed, storage = borrowing(output, pool=(1, 0), own_pool=own_pool), weakref.ref(output.untyped_storage())
        del output
        borrowed.check()
        assert (storage() is None) == bool(borrowed.shared) == bool(own_pool)


def test_a_replay_out_of_order_is_caught_only_where_it_overwrites():
    class Dead:
        def expired(self):
            return True

    def member(name, allocates, frees=(), reads=()):
        changes = [(0, (at, 8), True) for at in allocates] + [(1, (at, 8), False) for at in frees]
        inputs = {at: (Dead(), 8, Use((2,), torch.float32, "aten::mm", "at a.py:1")) for at in reads}
        return Member((7, 0), name, Allocator([], [], changes), inputs)

    def replay(*members):
        for it in members:
            it.check()
            it.note_replay()

    first, second = member("first", [0]), member("second", [8])
    second_back, first_back = member("back", [16], [8], [8]), member("last", [8], [0, 8], [0])
    replay(*[first, second, second_back, second_back, first_back] * 2)
    with pytest.raises(StaleMemoryError, match="comes from the graph captured at second, and the one captured at last"):
        replay(first, second, first_back, second_back)
