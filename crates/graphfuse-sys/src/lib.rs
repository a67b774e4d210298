//! The CUDA driver's structs and entry points, loaded at run time.
