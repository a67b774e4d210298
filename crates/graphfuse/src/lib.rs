//! Safe, fast CUDA Graphs that also run on the CPU.
