//! C structs in native memory: layouts, allocation, views, buffers and a stack.
