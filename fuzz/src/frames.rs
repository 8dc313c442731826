#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| _ = hawser_net::sim::fuzz::frames(input));
