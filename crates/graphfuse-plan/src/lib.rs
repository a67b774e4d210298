//! The rules, file formats and optimiser behind graphfuse, as plain data.
