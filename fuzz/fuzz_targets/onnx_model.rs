//! Loads, imports and runs any bytes as an ONNX model.

#![no_main]

#[path = "../../crates/frit-formats/tests/support/exercise.rs"]
mod exercise;
#[path = "../../crates/frit-formats/tests/support/mutate.rs"]
mod mutate;

use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};
use rand::SeedableRng;
use rand::rngs::SmallRng;

fuzz_target!(|file: &[u8]| {
    exercise::exercise(file);
});

// Changing bytes mostly breaks a length, and then tests only the decoder.
fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    let changed = mutate::mutate(&data[..size], &mut SmallRng::seed_from_u64(seed.into()));
    if seed.is_multiple_of(4) || changed.len() > max_size {
        return fuzzer_mutate(data, size, max_size);
    }
    data[..changed.len()].copy_from_slice(&changed);
    changed.len()
});
