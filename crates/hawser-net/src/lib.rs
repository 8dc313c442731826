//! Transports: shared memory, TCP and RDMA verbs.
