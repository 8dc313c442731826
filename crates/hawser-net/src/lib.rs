//! Transports: shared memory, TCP and RDMA verbs.

pub mod shm;
