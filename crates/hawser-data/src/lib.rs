//! Datatypes, packing, reductions and access to user memory.
