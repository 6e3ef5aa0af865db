#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    rma_tcp::fuzz(input);
    rma_core::stream::fuzz(input);
});
