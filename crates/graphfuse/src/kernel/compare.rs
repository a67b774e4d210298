//! Comparing a declaration's parameters with the kernel's own.

use crate::ptx::{Class, Parameter};
use crate::{Error, Result};

const TYPES: &str = "int is i32, size_t is usize, float is f32 and a pointer is In or InOut";

pub(super) fn sizes(declared: &[usize], real: &[usize]) -> Result<()> {
    if declared.len() != real.len() {
        return Err(Error::invalid(
            format_args!(
                "it is declared with {} parameters, but has {}, of {real:?} bytes",
                declared.len(),
                real.len()
            ),
            "list one type for each; a buffer passes only its address, not its length",
        ));
    }
    match (0..real.len()).find(|&index| declared[index] != real[index]) {
        None => Ok(()),
        Some(index) => Err(Error::invalid(
            format_args!(
                "parameter {index} is declared with {} bytes, but has {}",
                declared[index], real[index]
            ),
            TYPES,
        )),
    }
}

/// Only a barrier may be given an address as a number, since nothing would order it by that memory.
pub(super) fn classes(declared: &[Class], real: &[Parameter], is_barrier: bool) -> Result<()> {
    let noun = |class| match class {
        Class::Float => "a float",
        Class::Pointer => "a pointer",
        Class::Integer | Class::Unknown => "an integer",
    };
    for (index, (&ours, theirs)) in declared.iter().zip(real).enumerate() {
        let fits = match (ours, theirs.class) {
            (Class::Unknown, _) | (_, Class::Unknown) | (Class::Pointer, Class::Integer) => true,
            (Class::Integer, Class::Pointer) => is_barrier,
            (ours, theirs) => ours == theirs,
        };
        if !fits {
            let (ours, theirs) = (noun(ours), noun(theirs.class));
            let problem = format!("parameter {index} is declared as {ours}, but is {theirs}");
            return Err(Error::invalid(problem, TYPES));
        }
    }
    Ok(())
}
