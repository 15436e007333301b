// WGSL lets a compiler assume that no float is infinite or NaN, and wgpu has Metal's do so (fast math). These functions
// therefore tell such values by their bits, and give none of them to a built-in function.

// The same bits, which the compiler can no longer know: a launch has fewer than 2^31 groups.
fn frit_opaque(bits: u32) -> u32 {
    return bits | (launch[0][0] >> 31u);
}

fn frit_float(bits: u32) -> f32 {
    return bitcast<f32>(frit_opaque(bits));
}

fn frit_magnitude(x: f32) -> u32 {
    return bitcast<u32>(x) & 0x7fffffffu;
}

fn frit_is_nan(x: f32) -> bool {
    return frit_magnitude(x) > frit_opaque(0x7f800000u);
}

fn frit_is_finite(x: f32) -> bool {
    return frit_magnitude(x) < frit_opaque(0x7f800000u);
}

// An integer that is ordered as the floats are, with one value for both zeros.
fn frit_rank(x: f32) -> i32 {
    let sign = bitcast<i32>(x) >> 31u;
    return (i32(frit_magnitude(x)) ^ sign) - sign;
}

fn frit_eq(a: f32, b: f32) -> bool {
    return (frit_rank(a) == frit_rank(b)) & !frit_is_nan(b);
}

fn frit_lt(a: f32, b: f32) -> bool {
    return (frit_rank(a) < frit_rank(b)) & !(frit_is_nan(a) | frit_is_nan(b));
}

// `bound` is the bits of a finite float with its sign set.
fn frit_is_below(x: f32, bound: u32) -> bool {
    return bitcast<u32>(x) - (bound + 1u) < frit_opaque(0xff800000u - bound);
}

fn frit_le(a: f32, b: f32) -> bool {
    return (frit_rank(a) <= frit_rank(b)) & !(frit_is_nan(a) | frit_is_nan(b));
}

// A sum, and no bitwise blend: under an AVX-512 mask, LLVM 15 gives that a `vpternlogd` with the wrong truth table, which
// Mesa's software driver then runs.
fn frit_with_sign(size: f32, signed_value: f32) -> f32 {
    return bitcast<f32>(frit_magnitude(size) + (bitcast<u32>(signed_value) >> 31u) * frit_opaque(0x80000000u));
}

// `value`, or else NaN.
fn frit_defined(value: f32, is_defined: bool) -> f32 {
    return bitcast<f32>(select(frit_opaque(0x7fc00000u), bitcast<u32>(value), is_defined));
}

// `value`, or else `x` if that is infinite or NaN.
fn frit_if_finite(value: f32, x: f32) -> f32 {
    return bitcast<f32>(select(bitcast<u32>(x), bitcast<u32>(value), frit_is_finite(x)));
}

// It is 0 from -150 down to negative infinity, which is a masked score in attention.
fn frit_exp2(x: f32) -> f32 {
    return select(exp2(x), 0.0, bitcast<u32>(x) - 0xc3160000u <= frit_opaque(0xff800000u - 0xc3160000u));
}

fn frit_exp(x: f32) -> f32 {
    let rank = frit_rank(x);
    let power = select(bitcast<u32>(exp(x)), 0u, rank < -0x42d00000);
    return frit_defined(bitcast<f32>(select(power, frit_opaque(0x7f800000u), rank > 0x42b17217)), !frit_is_nan(x));
}

// top / (1 + e^x). Above 64 the 1 is lost, and e^x may overflow.
fn frit_over_one_plus_exp(top: f32, x: f32) -> f32 {
    let is_large = frit_rank(x) > 0x42800000;
    let power = frit_exp(select(x, -x, is_large));
    return select(top / (1.0 + power), top * power, is_large);
}

fn frit_sqrt(x: f32) -> f32 {
    return frit_defined(frit_if_finite(sqrt(x), x), frit_rank(x) >= 0);
}

// Devices multiply by a reciprocal, which can leave 21 / 7 just under 3. The remainder of the significands says by how
// many units in the last place. It is found in integers, since a compiler may take a - a / b * b to be zero.
fn frit_div(a: f32, b: f32) -> f32 {
    // The reciprocal of one of the largest floats is subnormal, and may be taken for zero.
    let scale = select(1.0, 0.25, frit_magnitude(b) > 0x7e000000u);
    let bits = bitcast<vec3<u32>>(vec3(a, b, (a * scale) / (b * scale)));
    let exponents = (bits >> vec3(23u)) & vec3(0xffu);
    let significands = (bits & vec3(0x7fffffu)) | vec3(0x800000u);
    let shift = (exponents.x + 150u - exponents.y - exponents.z) & 31u;
    let remainder = bitcast<i32>((significands.x << shift) - significands.y * significands.z);
    let divisor = i32(significands.y);
    let guess = i32(round(f32(remainder) / f32(divisor)));
    let twice_left = 2 * (remainder - guess * divisor);
    let units = guess + i32(twice_left > divisor) - i32(twice_left < -divisor);
    let is_ordinary = all(exponents - vec3(1u) < vec3(254u)) && abs(units) <= 4;
    return bitcast<f32>(bits.z + select(0u, bitcast<u32>(units), is_ordinary));
}

// Long division of the significands, 8 bits at a time, which is exact.
fn frit_rem(a: f32, b: f32) -> f32 {
    let bits = vec2(frit_magnitude(a), frit_magnitude(b));
    let exponents = max(bits >> vec2(23u), vec2(1u));
    let significands = bits - ((exponents - vec2(1u)) << vec2(23u));
    var rest = bits.x;
    if (bits.x >= bits.y && bits.y != 0u) {
        rest = significands.x % significands.y;
        for (var left = exponents.x - exponents.y; left != 0u; left -= min(left, 8u)) {
            rest = (rest << min(left, 8u)) % significands.y;
        }
        let shift = min(countLeadingZeros(rest) - 8u, exponents.y - 1u);
        rest = select((rest << shift) + ((exponents.y - 1u - shift) << 23u), 0u, rest == 0u);
    }
    return frit_defined(frit_with_sign(bitcast<f32>(rest), a), (bits.y != 0u) & frit_is_finite(a) & !frit_is_nan(b));
}

fn frit_log(x: f32) -> f32 {
    let bits = select(bitcast<u32>(frit_if_finite(log(x), x)), frit_opaque(0xff800000u), frit_magnitude(x) == 0u);
    return frit_defined(bitcast<f32>(bits), frit_rank(x) >= 0);
}

// log(1 + x) = 2 atanh(x / (2 + x)), whose series is short near zero.
fn frit_log1p(x: f32) -> f32 {
    let s = x / (2.0 + x);
    let t = s * s;
    return select(frit_log(1.0 + x), 2.0 * s * (1.0 + t * (1.0 / 3.0 + t * (1.0 / 5.0 + t / 7.0))), frit_lt(abs(x), 0.25));
}

fn frit_pow(base: f32, exponent: f32) -> f32 {
    let one = 0x3f800000u;
    // From 2^24 on, every float is an even integer.
    let capped = min(frit_magnitude(exponent), 0x4b800000u);
    let count = u32(bitcast<f32>(capped));
    let is_whole = bitcast<u32>(f32(count)) == capped;
    var size = 1.0;
    if (capped == 0u || frit_magnitude(base) == one) {
        size = 1.0;
    } else if (frit_magnitude(base) == 0u || !frit_is_finite(base) || !frit_is_finite(exponent)) {
        size = frit_float(select(0u, 0x7f800000u, (frit_magnitude(base) > one) == (frit_rank(exponent) > 0)));
    } else if (is_whole && count <= 64u) {
        // Small whole powers are exact, as they are elsewhere.
        var square = abs(base);
        for (var rest = count; rest != 0u; rest >>= 1u) {
            size *= select(1.0, square, (rest & 1u) == 1u);
            square *= select(1.0, square, rest > 1u);
        }
        size = select(size, frit_div(1.0, size), frit_rank(exponent) < 0);
    } else {
        size = frit_exp(exponent * log(abs(base)));
    }
    let sign = (bitcast<u32>(base) >> 31u) & count & u32(is_whole);
    let is_real = is_whole | (frit_rank(base) >= 0) | !frit_is_finite(base);
    let is_one = (capped == 0u) | (bitcast<u32>(base) == one);
    let are_numbers = !(frit_is_nan(base) | frit_is_nan(exponent));
    return frit_defined(bitcast<f32>(bitcast<u32>(size) + (sign << 31u)), is_one | (is_real & are_numbers));
}

// The same angle between -pi and pi. The first two parts of 2 pi have few bits, so their products are exact.
fn frit_angle(x: f32) -> f32 {
    let turns = round(x * 0.15915494);
    return fma(turns, -3.0199160e-7, fma(turns, -1.9350052e-3, fma(turns, -6.28125, x)));
}

fn frit_sin(x: f32) -> f32 {
    let t = x * x;
    let near = x * (1.0 - t * (1.0 / 6.0 - t / 120.0));
    return frit_defined(select(sin(frit_angle(x)), near, frit_lt(abs(x), 0.125)), frit_is_finite(x));
}

fn frit_cos(x: f32) -> f32 {
    return frit_defined(cos(frit_angle(x)), frit_is_finite(x));
}

fn frit_tan(x: f32) -> f32 {
    return frit_sin(x) / frit_cos(x);
}

fn frit_atan(x: f32) -> f32 {
    let size = bitcast<f32>(min(frit_magnitude(x), 0x4f000000u));
    return frit_defined(frit_with_sign(atan(size), x), !frit_is_nan(x));
}

fn frit_asin(x: f32) -> f32 {
    return frit_defined(2.0 * atan(x / (1.0 + sqrt((1.0 - x) * (1.0 + x)))), frit_le(abs(x), 1.0));
}

fn frit_acos(x: f32) -> f32 {
    let angle = 2.0 * frit_asin(sqrt(max(1.0 - abs(x), 0.0) * 0.5));
    return frit_defined(select(angle, 3.14159265 - angle, frit_rank(x) < 0), frit_le(abs(x), 1.0));
}

// e^|x| / 2, which is finite a little further than e^|x| is.
fn frit_half_exp(x: f32) -> f32 {
    let is_large = frit_rank(abs(x)) > 0x42800000;
    return frit_exp(select(abs(x), abs(x) - 1.0, is_large)) * select(0.5, 1.35914091, is_large);
}

fn frit_cosh(x: f32) -> f32 {
    return frit_half_exp(x) + 0.5 * frit_exp(-abs(x));
}

fn frit_sinh(x: f32) -> f32 {
    let t = x * x;
    let near = x * (1.0 + t * (1.0 / 6.0 + t * (1.0 / 120.0 + t / 5040.0)));
    return select(frit_with_sign(frit_half_exp(x) - 0.5 * frit_exp(-abs(x)), x), near, frit_lt(abs(x), 0.5));
}

fn frit_tanh(x: f32) -> f32 {
    let t = x * x;
    let near = x * (1.0 - t * (1.0 / 3.0 - t * (2.0 / 15.0 - t * (17.0 / 315.0))));
    let size = bitcast<f32>(min(frit_magnitude(x), 0x41a00000u));
    let far = frit_with_sign(1.0 - 2.0 / (exp(2.0 * size) + 1.0), x);
    return frit_defined(select(far, near, size < 0.2), !frit_is_nan(x));
}

fn frit_asinh(x: f32) -> f32 {
    let size = abs(x);
    let near = frit_log1p(size + size * size / (1.0 + sqrt(1.0 + size * size)));
    return frit_with_sign(select(frit_log(size) + 0.69314718, near, frit_lt(size, 1e4)), x);
}

fn frit_acosh(x: f32) -> f32 {
    let near = frit_log1p(x - 1.0 + sqrt((x - 1.0) * (x + 1.0)));
    return frit_defined(select(frit_log(x) + 0.69314718, near, frit_lt(x, 1e4)), frit_le(1.0, x));
}

fn frit_atanh(x: f32) -> f32 {
    return 0.5 * (frit_log1p(x) - frit_log1p(-x));
}

// Taylor's series near zero, and beyond it formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7.
fn frit_erf(x: f32) -> f32 {
    let size = bitcast<f32>(min(frit_magnitude(x), 0x41000000u));
    let s = size * size;
    let near = 1.12837917 * x * (1.0 - s * (1.0 / 3.0 - s * (1.0 / 10.0 - s * (1.0 / 42.0 - s / 216.0))));
    let t = 1.0 / (1.0 + 0.3275911 * size);
    let tail = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    return frit_defined(select(frit_with_sign(1.0 - tail * exp(-s), x), near, size < 0.35), !frit_is_nan(x));
}

// The bits of the nearest f16, with ties to even. Some devices truncate in pack2x16float.
fn frit_half(x: f32) -> u32 {
    let bits = bitcast<u32>(x) & 0x7fffffffu;
    let normal = (bits - 0x38000000u + 0xfffu + ((bits >> 13u) & 1u)) >> 13u;
    let subnormal = u32(round(bitcast<f32>(min(bits, 0x38800000u)) * 16777216.0));
    let size = select(select(min(normal, 0x7c00u), 0x7e00u, frit_is_nan(x)), subnormal, bits < 0x38800000u);
    return size | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}

fn frit_brain_float(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    return select(bits + 0x7fffu + ((bits >> 16u) & 1u), bits | 0x400000u, frit_is_nan(x)) >> 16u;
}

fn frit_quantize(steps: f32, low: f32, high: f32) -> i32 {
    return i32(round(select(low, select(high, steps, frit_lt(steps, high)), frit_lt(low, steps))));
}
