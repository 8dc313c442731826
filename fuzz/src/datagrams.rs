#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| hawser_net::sim::fuzz::datagrams(input));
