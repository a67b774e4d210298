//! CUDA versions.

use std::fmt;

/// A CUDA version, such as 12.3. For a driver it is the newest CUDA that the driver supports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version {
    /// The 12 of 12.3.
    pub major: u16,
    /// The 3 of 12.3.
    pub minor: u16,
}

impl Version {
    /// The oldest driver that is accepted: the first with edge data and conditional nodes.
    pub const OLDEST: Self = Self::new(12, 3);

    /// The version `major.minor`.
    pub const fn new(major: u16, minor: u16) -> Self {
        Self { major, minor }
    }

    /// Decodes the driver's form, in which 12.3 is 12030.
    pub(crate) const fn decode(number: i32) -> Self {
        Self::new((number / 1000) as u16, (number % 1000 / 10) as u16)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}
