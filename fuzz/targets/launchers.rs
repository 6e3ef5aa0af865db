#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    rma_pmi::fuzz(input);
    rma_launch::fuzz(input);
});
