//! One contract for `Network`, held against the simulator and against real sockets.

mod connections;
mod fuzzed;
mod loopback;
mod simulated;
mod traffic;
