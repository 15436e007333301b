use super::*;

/// Each format, its number in GGUF, and the [`digest`] of what the `gguf` package of llama.cpp decodes from [`noise`].
const DIGESTS: [(&str, u32, u64); 13] = [
    ("q4_0", 2, 0xf1c0_0a54_63ff_290f),
    ("q4_1", 3, 0x37e9_93f4_f709_3038),
    ("q5_0", 6, 0xc184_24ae_cb3b_93cb),
    ("q5_1", 7, 0x1e4b_2280_e293_02d1),
    ("q8_0", 8, 0xad12_36e9_00fa_365e),
    ("iq4_nl", 20, 0x0700_208f_91c6_8a54),
    ("mxfp4", 39, 0x18e6_7559_43a4_c066),
    ("q2_k", 10, 0xe797_953d_9574_5590),
    ("q3_k", 11, 0x1101_3a09_5155_6a62),
    ("q4_k", 12, 0x3439_f835_a0a0_e2fa),
    ("q5_k", 13, 0x42a1_847a_cc9e_5857),
    ("q6_k", 14, 0x4b8e_8142_09b7_4016),
    ("iq4_xs", 23, 0x26f7_bf4e_fc31_9ef4),
];

/// 300 blocks of random bytes, so that the scales include subnormal numbers and NaN.
fn noise(format: &QuantFormat) -> Vec<u8> {
    let states = std::iter::successors(Some(1u32), |state| Some(state.wrapping_mul(1664525).wrapping_add(1013904223)));
    states.skip(1).take(300 * format.bytes()).map(|state| (state >> 24) as u8).collect()
}

fn decoded(format: &QuantFormat, blocks: &[u8]) -> Vec<f32> {
    let mut weights = vec![0.0; blocks.len() / format.bytes() * format.block()];
    format.decode(blocks, &mut weights);
    weights
}

/// A hash of the bits, in which all NaNs are alike, and so are both zeros.
fn digest(weights: &[f32]) -> u64 {
    weights.iter().fold(0, |hash, weight| {
        let bits = if weight.is_nan() { 1 } else { (weight + 0.0).to_bits() };
        let hash = (hash ^ u64::from(bits)).wrapping_mul(0x100_0000_01b3).wrapping_add(1);
        hash ^ hash >> 29
    })
}

#[test]
fn gguf_formats_decode_to_the_bits_of_the_gguf_package() {
    for (name, number, expected) in DIGESTS {
        let format = QuantFormat::named(name).unwrap();
        assert_eq!((format.gguf_type(), digest(&decoded(format, &noise(format)))), (Some(number), expected), "{name}");
    }
}

#[test]
fn the_other_formats_decode_as_described() {
    let first = |name, block: &[u8]| decoded(QuantFormat::named(name).unwrap(), block)[..4].to_vec();
    assert_eq!(first("u2", &[0b1110_0100, 0, 0, 0]), [0.0, 1.0, 2.0, 3.0]);
    assert_eq!(first("u4", &[0x21, 0xf3, 0, 0]), [1.0, 2.0, 3.0, 15.0]);
    assert_eq!(first("u8", &[1, 2, 128, 255]), [1.0, 2.0, 128.0, 255.0]);
    assert_eq!(first("fp4", &[0x53, 0xfb, 0, 0]), [1.0, 0.5, -1.0, -0.25]);
    assert_eq!(first("NF4", &[0x70, 0xdf, 0, 0]), [-1.0, 0.0, 1.0, 0.562_617]);
    let quants = [&[1, 255, 127, 128][..], &[0; 284]].concat();
    assert_eq!(first("q8_1", &[&[0, 0x40, 9, 9], &quants[..32]].concat()), [2.0, -2.0, 254.0, -256.0]);
    assert_eq!(first("q8_k", &[&0.5f32.to_le_bytes()[..], &quants].concat()), [0.5, -0.5, 63.5, -64.0]);
    assert!(QuantFormat::named("q9").unwrap_err().to_string().contains("\"q9\" is not one of u2, u4"));
}

/// The CPU's kernels read without checks, and rely on all of this.
#[test]
fn every_row_keeps_the_decoders_rules() {
    for format in FORMATS {
        let (name, planes) = (format.name, format.quants.planes);
        let is_aligned = |offset: usize, size: usize| (offset + format.alignment_padding()).is_multiple_of(size);
        assert!(std::ptr::eq(QuantFormat::named(name).unwrap(), format), "{name} is there twice");
        assert!(format.block.is_power_of_two() && format.group.is_power_of_two(), "{name}");
        assert!(format.is_bare() || (GROUP_UNIT..=format.block).contains(&format.group), "{name}");
        assert!(planes.iter().all(|plane| is_aligned(plane.offset, 4) && plane.skipped % 4 == 0), "{name}");
        assert!(planes.iter().all(|plane| plane.run >= 4 || plane.run == 1 && plane.bits < 8), "{name}");
        assert!(planes.iter().map(|plane| plane.bits).sum::<usize>() <= if format.levels.is_some() { 4 } else { 8 });
        for factor in format.scale.iter().chain(format.offset) {
            match *factor {
                Factor::F16(offset) => assert!(is_aligned(offset, 2), "{name}"),
                Factor::F32(offset) => assert!(is_aligned(offset, 4), "{name}"),
                _ => {}
            }
        }
        let is_whole = format.levels.is_none_or(|levels| levels.iter().all(|&level| level == f32::from(level as i8)));
        assert_eq!(format.dot_type(), if is_whole { DType::I8 } else { DType::F32 }, "{name}");
        // Plain arithmetic checks its bounds, and the places that it reads don't depend on the bytes.
        assert_eq!(decoded(format, &vec![0; format.bytes]).len(), format.block);
    }
}

#[test]
fn encoding_loses_no_more_than_the_bits_allow() {
    // A bell curve, with one group of zeros.
    let bell =
        |at: u32| (0..6).map(|term| ((at * 6 + term).pow(2).wrapping_mul(2_654_435_761) >> 8) as f32).sum::<f32>();
    let mut weights: Vec<f32> = (0..4096).map(|at| (bell(at) / (1 << 24) as f32 - 3.0) * 0.03).collect();
    weights[64..96].fill(0.0);
    for format in FORMATS.iter().filter(|format| !format.is_bare()) {
        let (mut blocks, mut decoded) = (vec![0xff; 4096 / format.block() * format.bytes()], vec![0.0; 4096]);
        format.encode(&weights, &mut blocks);
        format.decode(&blocks, &mut decoded);
        let error: f32 = weights.iter().zip(&decoded).map(|(a, b)| (a - b).powi(2)).sum();
        let error = (error / weights.iter().map(|weight| weight * weight).sum::<f32>()).sqrt();
        let bits = Panels::new(format, 4, 1, 256).unwrap().bits;
        assert!(error < 2.0 / (1 << bits) as f32, "{format}: {error}");
    }
}
