//! The MPI engine and the runtime that drives it.
