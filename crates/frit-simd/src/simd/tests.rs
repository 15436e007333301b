use std::array::from_fn;

use half::bf16;

use super::{ByteTable, MAX_LANES, Simd};
use crate::{Isa, dispatch};

#[test]
fn every_byte_finds_its_entry() {
    let table = ByteTable::new(from_fn(|at| (at * 167 + 13) as u8));
    for (isa, first) in Isa::for_tests().into_iter().flat_map(|isa| (0..8).map(move |first| (isa, first))) {
        let positions = from_fn(|at| (first + 8 * (at * 7 % 32)) as u8);
        assert_eq!(dispatch!(isa, |s| s.translate(&table, positions)), positions.map(|at| table.get(at)), "{isa}");
    }
}

#[test]
fn four_vectors_of_codes_round_and_saturate() {
    let awkward = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 3e9, -3e9, 4e4, -4e4, 0.5, 1.5, -2.5, 255.5];
    let values: [f32; 4 * MAX_LANES] = from_fn(|at| awkward.get(at % 17).copied().unwrap_or(at as f32 * 5.3 - 140.0));
    for (isa, codes) in Isa::for_tests().into_iter().flat_map(|isa| [(isa, [0, 0]), (isa, [131, 0x80])]) {
        let (lanes, mut paired, mut reversed) = (isa.lanes(), [0u8; 4 * MAX_LANES], [0u8; 4 * MAX_LANES]);
        let places = |start: *mut u8, order: [usize; 4]| order.map(|at| start.wrapping_add(at * lanes));
        // SAFETY: each array holds four vectors of any width.
        dispatch!(isa, |s| unsafe {
            let at = |vector: usize| values.as_ptr().add(vector * lanes);
            let four = [s.load(at(0)), s.load(at(1)), s.load(at(2)), s.load(at(3))];
            s.store_four_u8::<true>(places(paired.as_mut_ptr(), [2, 3, 0, 1]), four, codes);
            s.store_four_u8::<false>(places(reversed.as_mut_ptr(), [3, 2, 1, 0]), four, codes);
        });
        for (at, value) in values[..4 * lanes].iter().enumerate() {
            let expected = (value.round_ties_even() + f32::from(codes[0])) as u8 ^ codes[1];
            let found = [paired[at ^ (2 * lanes)], reversed[at ^ (3 * lanes)]];
            assert_eq!(found, [expected; 2], "{isa}: {value}");
        }
    }
}

#[test]
fn some_lanes_round_to_the_nearest_bf16_and_come_back() {
    // Ties either way, a carry into the exponent, an overflow, a subnormal, and NaNs whose upper halves are not.
    let bits = [0x3f80_8000, 0x3f81_8000, 0xbfff_ffff, 0x7f7f_ffff, 0x0000_8001, 0x7f80_0001, 0xffff_ffff, 0x8000_0000];
    for (isa, first) in Isa::for_tests().into_iter().flat_map(|isa| [(isa, 0), (isa, 4)]) {
        let values: [f32; MAX_LANES] = from_fn(|at| f32::from_bits(bits[(first + at) % bits.len()]));
        for count in 0..=isa.lanes() {
            let mut stored = [7u16; MAX_LANES];
            // SAFETY: both arrays hold any vector.
            let loaded = dispatch!(isa, |s| unsafe {
                s.store_nearest_bf16(stored.as_mut_ptr(), s.load(values.as_ptr()), count);
                s.to_array(s.load_some_bf16(stored.as_ptr(), count))
            });
            let nearest = |at: usize| (at < count).then(|| bf16::from_f32(values[at]).to_bits());
            assert_eq!(stored, from_fn(|at| nearest(at).unwrap_or(7)), "{isa}");
            assert_eq!(loaded.map(f32::to_bits), from_fn(|at| u32::from(nearest(at).unwrap_or(0)) << 16), "{isa}");
        }
    }
}
