"""Batches and block copies inside a graph that PyTorch captures."""

import weakref

import graphfuse
import pytest

MIB = 1 << 20


def test_they_are_no_barriers(torch):
    xs, saved, cache = ([torch.rand(64, 256, device="cuda") for _ in range(4)] for _ in range(3))
    save, beams = graphfuse.Batch().copy(saved, xs), graphfuse.BlockCopy(cache)
    parents, old = torch.randperm(64, device="cuda"), [it.clone() for it in cache]
    with torch.cuda.graph(graph := graphfuse.torch.CUDAGraph()):
        first = [it.sin_() * 2 for it in xs]
        save.run()
        beams.gather(parents.flip(0))
        graphfuse.Batch().zero([it[:, :8] for it in first]).run()
        last = [a + b + c for a, b, c in zip(first, saved, cache)]
    assert graph.verify() and "barrier" not in str(graph.tune())
    expected = [it.sin() for it in xs]
    graph.replay()
    for x, kept, out in zip(expected, old, last):
        assert torch.equal(out, torch.nn.functional.pad(x[:, 8:] * 2, (8, 0)) + x + kept[parents.flip(0)])
    xs[0].resize_(1 << 20)
    with pytest.raises(graphfuse.torch.StaleMemoryError, match="resized or moved"):
        graph.replay()


def test_fences_and_pinned_memory_stay_barriers(torch):
    a, b, pinned = torch.ones(8, device="cuda"), torch.ones(8, device="cuda"), torch.ones(8).pin_memory()
    only_ours = graphfuse.Batch().copy(b, torch.full_like(b, 4))
    with torch.cuda.graph(graph := graphfuse.torch.CUDAGraph()):
        graphfuse.Batch().zero(a).fence().zero(b).run()
        a += 1
        only_ours.run()
        graphfuse.Batch().copy([a[:4], a[4:]], [pinned[4:], pinned[:4]]).run()
        b += a
    text = str(graph.report())
    assert "has a fence" in text and "memory outside cuda:0" in text
    graph.replay()
    assert (b == 5).all()


@pytest.mark.parametrize("ours", [False, True])
def test_graphs_that_share_a_pool_take_no_more_for_their_batches(torch, ours):
    x, out = torch.ones(4, 4 * MIB, device="cuda"), torch.zeros(4, 4 * MIB, device="cuda")
    kind = graphfuse.torch.CUDAGraph if ours else torch.cuda.CUDAGraph

    def pool_bytes(copy):
        pool, graphs = torch.cuda.graph_pool_handle(), [kind() for _ in range(5)]
        for number, graph in enumerate(graphs):
            with torch.cuda.graph(graph, pool=pool):
                copy(x * number)
        for number, graph in enumerate(graphs):
            graph.replay()
            assert (out == number).all()
        return sum(it["total_size"] for it in torch.cuda.memory_snapshot() if it["segment_pool_id"] == pool)

    least = pool_bytes(out.copy_)
    assert least >= x.nbytes
    assert pool_bytes(lambda it: graphfuse.Batch().copy(list(out), list(it)).run()) <= least + 2 * MIB
    assert pool_bytes(lambda it: graphfuse.BlockCopy(out, source=it).where(it[:, 0] >= 0)) <= least + 2 * MIB


@pytest.mark.parametrize("is_made_inside", [False, True])
def test_another_graphs_memory_is_held(torch, is_made_inside):
    x, out = torch.ones(MIB, device="cuda"), torch.zeros(MIB, device="cuda")
    with torch.cuda.graph(maker := torch.cuda.CUDAGraph()):
        made = x * 3
        batch = graphfuse.Batch().copy(out, made) if is_made_inside else None
    maker.replay()
    with torch.cuda.graph(user := torch.cuda.CUDAGraph()):
        (batch or graphfuse.Batch().copy(out, made)).run()
    watch = weakref.ref(made.untyped_storage())
    del made, batch, maker
    graphfuse.synchronize()
    torch.cuda.empty_cache()
    assert watch() is not None
    user.replay()
    assert (out == 3).all()
