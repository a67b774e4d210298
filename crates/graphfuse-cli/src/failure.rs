//! Why a command exits with status 1.

use std::fmt::Display;
use std::path::Path;

use graphfuse_plan::file::Refusal;

/// The reasons, each printed on its own.
pub struct Failure(pub Vec<String>);

impl Failure {
    pub fn at(place: impl Display, reason: impl Display) -> Self {
        Self(vec![format!("{place}: {reason}")])
    }

    /// Everything that is wrong with a file.
    pub fn refused(path: &Path, Refusal(reasons): Refusal) -> Self {
        Self(
            reasons
                .iter()
                .map(|reason| format!("{}: {reason}", path.display()))
                .collect(),
        )
    }
}

impl From<graphfuse::Error> for Failure {
    fn from(error: graphfuse::Error) -> Self {
        Self(vec![error.to_string()])
    }
}
