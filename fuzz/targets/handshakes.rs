#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    rma_async::fuzzing::handshake(input);
    rma_fabric::fuzz(input);
    rma_shm::fuzz(input);
});
