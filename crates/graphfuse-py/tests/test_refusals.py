"""Bad input raises an exception that says what to change, and leaves the batch as it was."""

import copy

import graphfuse
import numpy as np
import pytest
from protocols import CudaInterface, DLPack

A = np.ones((4, 4), "f4")
FROZEN = np.frombuffer(bytes(8))
RECORDS = np.ones(3, "i4,i4")


class OnRocm(DLPack):
    def __dlpack_device__(self):
        return 10, 0


def refuses(error, message, call, batch=None):
    with pytest.raises(error, match=f"(?s){message}") as caught:
        call(batch if batch is not None else graphfuse.Batch())
    assert "\nhelp: " in str(caught.value)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, r"arrays\[1\] is read-only", lambda b: b.zero([A, FROZEN])),
        (ValueError, "arrays is read-only", lambda b: b.fill(DLPack(FROZEN), 1)),
        (ValueError, "dst is read-only", lambda b: b.copy(b"ab", bytearray(2))),
        (ValueError, r"\[1\] .* more than one axis.*list\(view\)", lambda b: b.zero([A, A[::2, :3:2]])),
        (ValueError, "elements that overlap", lambda b: b.zero(np.lib.stride_tricks.as_strided(A, (3,), (2,)))),
        (ValueError, "does not transpose", lambda b: b.copy(A, A.copy().T)),
        (ValueError, "reverse", lambda b: b.copy(A[0], A[1, ::-1])),
        (ValueError, "broadcast", lambda b: b.copy(A, np.broadcast_to(A[0].copy(), (4, 4)))),
        (ValueError, r"dst\[0\] has shape \(4, 4\), but src\[0\] has \(16,\)", lambda b: b.copy([A], [A.ravel()])),
        (TypeError, "dtype float32, but src is of int32", lambda b: b.copy(A, A.astype("i4"))),
        (TypeError, "dtype float32, but src is of >f4", lambda b: b.copy(A, A.astype(">f4"))),
        (ValueError, "dst has 2 arrays, but src has 1", lambda b: b.copy([A, A], [A])),
        (ValueError, "dst overlaps src", lambda b: b.copy(A[1:], A[:3])),
        (ValueError, "uint8, which cannot take the value 256", lambda b: b.fill([A, np.ones(1, "u1")], 256)),
        (ValueError, "cannot take the value None", lambda b: b.fill(A, None)),
        (ValueError, "cannot take the value b'1'.*length 4", lambda b: b.fill(A, b"1")),
        (ValueError, "2 arrays, but 1 values", lambda b: b.fill([A, A], [1])),
        (TypeError, r"arrays\[1\] is None.*set_to_none", lambda b: b.zero([A, None])),
        (TypeError, r"arrays\[0\] is of type float", lambda b: b.zero([1.0])),
        (TypeError, "arrays is of type int", lambda b: b.zero(3)),
        (TypeError, r"\.values\(\)", lambda b: b.zero({"a": A})),
        (TypeError, "references to objects", lambda b: b.zero(np.array([A, None], object))),
        (TypeError, "masked", lambda b: b.zero(np.ma.array(A))),
        (ValueError, "some fields", lambda b: b.zero(RECORDS[["f0"]])),
        (ValueError, "device type 10", lambda b: b.zero(OnRocm(A))),
        (ValueError, "arrays are on the CPU", lambda b: b.run(stream=0)),
        (TypeError, "cannot be copied or pickled", copy.deepcopy),
    ],
)
def test_refused(error, message, call):
    kept = np.ones(2)
    batch = graphfuse.Batch().zero(kept)
    refuses(error, message, call, batch)
    batch.run()
    assert len(batch) == 1 and not kept.any() and A.all()


def test_tensors_whose_memory_is_not_their_values():
    torch = pytest.importorskip("torch")
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(2)
    for message, tensor in [
        ("sparse", torch.ones(2).to_sparse()),
        ("on meta", torch.ones(2, device="meta")),
        ("conjugated", torch.ones(2, dtype=torch.cfloat).conj()),
        ("negated", torch.ones(2, dtype=torch.cfloat).conj().imag),
        ("needs 16 bytes.*resized to 0", freed),
        ("FakeTensor", fake),
    ]:
        refuses(ValueError, message, lambda b, tensor=tensor: b.zero(tensor))


def test_jax_arrays_are_read_only():
    jax = pytest.importorskip("jax")
    for dtype in ("float32", "bfloat16"):
        refuses(ValueError, "read-only", lambda b, dtype=dtype: b.zero(jax.numpy.ones(3, dtype)))


def test_mixed_devices(torch):
    gpu = torch.ones(4, 4, device="cuda")
    refuses(ValueError, r"arrays\[1\] is on cpu, but arrays\[0\] is on cuda:0", lambda b: b.zero([gpu, A]))
    refuses(ValueError, "src is on cpu, but dst is on cuda:0", lambda b: b.copy(gpu, gpu.cpu()))
    refuses(ValueError, "is on cuda:0, but the batch is on cpu", lambda b: b.zero(A).zero(gpu))


def test_bad_gpu_arrays_and_streams(torch):
    gpu = torch.ones(4, device="cuda")
    refuses(ValueError, "read-only", lambda b: b.zero(CudaInterface(gpu, data=(gpu.data_ptr(), True))))
    refuses(ValueError, "not memory that CUDA knows", lambda b: b.zero(CudaInterface(gpu, data=(A.ctypes.data, False))))
    refuses(TypeError, "stream is of type str", lambda b: b.zero(gpu).run("default"))
    assert gpu.all()
