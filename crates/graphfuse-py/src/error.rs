//! The library's errors as Python's.

use graphfuse::ErrorKind;
use pyo3::PyErr;
use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyValueError};

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// It needs no GIL until it is raised.
pub(crate) struct Error(ErrorKind, String);

impl Error {
    pub fn invalid(message: impl ToString) -> Self {
        Self(ErrorKind::Invalid, message.to_string())
    }
}

impl<T: Into<graphfuse::Error>> From<T> for Error {
    fn from(error: T) -> Self {
        let error = error.into();
        Self(error.kind(), error.to_string())
    }
}

impl From<Error> for PyErr {
    fn from(Error(kind, message): Error) -> Self {
        if let Some(raised) = crate::call::interruption() {
            return raised;
        }
        match kind {
            ErrorKind::Invalid => PyValueError::new_err(message),
            ErrorKind::OutOfMemory => PyMemoryError::new_err(message),
            _ => PyRuntimeError::new_err(message),
        }
    }
}
