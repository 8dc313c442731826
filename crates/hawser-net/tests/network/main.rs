//! One contract for `Network`, held against the simulator and against real sockets.

mod connections;
mod corruption;
mod datagrams;
mod fuzzed;
mod job;
mod loopback;
mod simulated;
mod traffic;
