//! Which operators have formulas, and trying those on the host.

use graphfuse_codegen::Memory;
use graphfuse_plan::fuse;
use pyo3::prelude::*;

use crate::calls::{PyCall, read_call, write_call};

#[pyfunction]
pub(crate) fn has_formula(overload: &str) -> bool {
    fuse::has_formula(overload)
}

/// For the tests, which compare the interpreter with PyTorch's kernels for the CPU.
#[pyclass(frozen, module = "graphfuse._native")]
pub(crate) struct Sample(fuse::Sample);

#[pymethods]
impl Sample {
    /// Those that a call's formula depends on. There are none if it has no formula.
    #[staticmethod]
    fn of(call: PyCall<'_>) -> PyResult<Vec<Self>> {
        let nodes = |it: &_| Some(fuse::Nodes::assumed(it));
        let parts = fuse::Sample::of(&read_call(call)?, nodes).unwrap_or_default();
        Ok(parts.into_iter().map(|it| Self(it.1)).collect())
    }

    fn memory(&self) -> Vec<u8> {
        self.0.memory(0).bytes
    }

    fn calls<'py>(&self, py: Python<'py>, start: u64) -> PyResult<Vec<PyCall<'py>>> {
        self.0.calls(start).map(|it| write_call(py, &it)).collect()
    }

    /// What each formula leaves in its memory, where PyTorch has `left` that.
    fn interpret(&self, left: &[u8]) -> Vec<Vec<u8>> {
        let run = |(_, statements): (_, Vec<_>)| {
            let mut memory = Memory {
                start: 0,
                bytes: self.0.memory_before(&statements, 0, left),
            };
            memory.bytes.resize(self.0.bytes_with_scratch() as usize, 0);
            for body in statements.iter().filter_map(fuse::body_alone) {
                (0..body.rows)
                    .for_each(|row| graphfuse_codegen::interpret(&body, row, &mut memory));
            }
            memory.bytes[..left.len()].to_vec()
        };
        self.0.formulas(0).into_iter().map(run).collect()
    }
}
