"""Copies between caches, gathers and masks give what NumPy's indexing does."""

import graphfuse
import numpy as np
import pytest

SHAPES = [((40, 2, 16, 33), 0), ((2, 40, 16, 64), 1), ((3, 2, 40, 5), -2), ((40,), 0)]
DTYPES = ("f2", "u1", "f8", "c16")


def caches(rng, shape, axis=0, blocks=None):
    shape = list(shape)
    shape[axis] = blocks or shape[axis]
    return [rng.integers(0, 200, shape).astype(dtype) for dtype in DTYPES]


def forms(library, values):
    narrow = values.astype("u1" if values.dtype == bool else "i4")
    return [values.tolist(), values, library.put(values), library.put(narrow)]


def same(library, ours, theirs):
    return all(np.array_equal(library.get(a), b) for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize(("shape", "axis"), SHAPES)
def test_pairs_and_indices_from_a_cache_of_another_size(library, rng, shape, axis):
    theirs, sources = caches(rng, shape, axis), caches(rng, shape, axis, 57)
    ours = [library.put(it) for it in theirs]
    swap = graphfuse.BlockCopy(ours, axis, source=map(library.put, sources))
    for form in range(4):
        pairs = np.stack([rng.integers(0, 57, 30), rng.integers(0, 40, 30)], 1)
        pairs[:2] = (7, 7), (-1, -1)
        indices = np.where(rng.random(40) < 0.3, rng.integers(0, 57, 40), -1)
        swap.run(forms(library, pairs)[form])
        swap.gather(forms(library, indices)[form])
        for layer, source in zip(theirs, sources):
            for src, dst in [*pairs, *zip(indices, range(40))]:
                if src >= 0:
                    layer.swapaxes(0, axis)[dst] = source.swapaxes(0, axis)[src]
        assert same(library, ours, theirs)
    assert not swap.skipped()


@pytest.mark.parametrize(("shape", "axis"), SHAPES)
def test_a_gather_takes_old_contents_through_repeats_and_cycles(library, rng, shape, axis):
    theirs = caches(rng, shape, axis)
    ours = [library.put(it) for it in theirs]
    beams = graphfuse.BlockCopy(ours, axis)
    for form, indices in enumerate([rng.permutation(40), np.arange(-1, 39) % 40, *rng.integers(0, 40, (2, 40))]):
        beams.gather(forms(library, indices)[form])
        theirs = [it.take(indices, axis) for it in theirs]
        assert same(library, ours, theirs)


@pytest.mark.parametrize(("shape", "axis"), SHAPES)
def test_a_mask_takes_values_templates_and_whole_sources(library, rng, shape, axis):
    for form in range(4):
        theirs, (whole, one, other, _) = caches(rng, shape, axis), caches(rng, shape, axis)
        ours, mask = [library.put(it) for it in theirs], rng.random(40) < 0.4
        given = [library.put(whole), library.put(one.take([3], axis)), library.put(other.take(5, axis)), 2 - 3j]
        graphfuse.BlockCopy(ours, axis, source=given).where(forms(library, mask)[form])
        at = np.expand_dims(mask, [it for it in range(len(shape)) if it != axis % len(shape)])
        sources = [whole, one.take([3], axis), other.take([5], axis), 2 - 3j]
        assert same(library, ours, [np.where(at, new, old) for new, old in zip(sources, theirs)])
        graphfuse.BlockCopy(ours, axis, source=9).where(forms(library, ~mask)[form])
        assert same(library, ours, [np.where(at, new, np.full(shape, 9)) for new in sources])


def test_refusals_change_nothing(library):
    layer, other = library.put(np.arange(24.0).reshape(4, 6)), library.put(np.ones((9, 6)))
    twin, new = library.put(np.ones((4, 6))), graphfuse.BlockCopy
    within, reset, swap = new(layer), new(layer, source=0), new(layer, source=other)
    for error, message, call in [
        (ValueError, "mask has 3 elements, but a layer has 4", lambda: reset.where(library.put(np.ones(3, bool)))),
        (ValueError, "mask has 0 elements", lambda: reset.where(library.put(np.ones(0, bool)))),
        (ValueError, r"mask has shape \(4, 1\)", lambda: reset.where(library.put(np.ones((4, 1), bool)))),
        (TypeError, "mask is of dtype int64", lambda: reset.where(library.put(np.arange(4)))),
        (ValueError, "has no source", lambda: within.where([True] * 4)),
        (ValueError, "the source has 9 blocks, but a layer has 4", lambda: swap.where([True] * 4)),
        (ValueError, "indices has 5 elements", lambda: within.gather(library.put(np.zeros(5, "i8")))),
        (ValueError, "entry 3: its source is block 4", lambda: within.gather([1, 0, -1, 4])),
        (ValueError, "entry 0: its source is block 9", lambda: within.gather(np.full(4, 2**64 - 1, "u8"))),
        (TypeError, "indices is of dtype bool", lambda: within.gather([True] * 4)),
        (ValueError, "entry 1: its destination is block 8", lambda: swap.run([(8, 0), (0, 8)])),
        (ValueError, r"shape \(4, 6\), but source has \(9, 5\)", lambda: new(layer, source=other[:, :5])),
        (TypeError, "float64, but source is of float32", lambda: new(layer, source=library.put(np.ones(6, "f4")))),
        (ValueError, "2 layers, but source has 1", lambda: new([layer, twin], source=other)),
        (ValueError, r"source\[1\] has 8 blocks", lambda: new([layer, twin], source=[other, other[1:]])),
        (ValueError, r"layers\[0\] overlaps source\[1\]", lambda: new([layer, twin], source=[0, layer])),
        (ValueError, "cannot take the value None", lambda: new([layer], source=[None])),
        (TypeError, "source is a mapping", lambda: new(layer, source={"a": other})),
    ]:
        with pytest.raises(error, match=f"(?s){message}.*help: "):
            call()
    assert library.get(layer).ravel().tolist() == list(range(24))


def test_a_capture_reads_its_mask_and_indices_afresh(torch):
    state = torch.arange(8.0, device="cuda")
    beams, reset = graphfuse.BlockCopy(state), graphfuse.BlockCopy(state, source=-1)
    indices, mask = torch.full([8], -1, device="cuda"), torch.zeros(8, dtype=torch.bool, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(keep_graph=True)):
        beams.gather(indices)
        reset.where(mask)
    assert graphfuse.inspect(graph).nodes == 2
    indices[:4], mask[7] = torch.tensor([1, 0, 8, 7]), True
    del reset
    graph.replay()
    assert state.tolist() == [1, 0, 2, 7, 4, 5, 6, -1]
    assert beams.skipped().reasons[0].startswith("entry 2: its source is block 8")
