//! Other people's kernels and libraries' calls: declared once, then launched by safe code.

mod arguments;
mod call;
mod check;
mod compare;
mod declare;
mod given;
mod guard;
mod handle;
mod launch;
mod library_call;
mod limits;
mod module;
mod param;
mod rows;

pub(crate) use arguments::Arguments;
pub(crate) use call::KernelCall;
pub(crate) use check::CheckedArgs;
pub use declare::Declaration;
pub(crate) use given::{Reader, Span};
pub(crate) use guard::guarded;
pub use handle::Kernel;
pub use launch::{Dims, Launch};
pub use library_call::{CallDeclaration, LibraryCall};
pub use module::Module;
pub use param::{In, In2d, InOut, InOut2d, List, Optional, Param, Signature};
pub use rows::{Rows, RowsMut};
