#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| drop(hawser_net::sim::fuzz::frames(input)));
