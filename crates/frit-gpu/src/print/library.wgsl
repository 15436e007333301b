// WGSL leaves infinities, NaNs and much of the accuracy of its functions to the device. These settle them.

fn frit_float(bits: u32) -> f32 {
    return bitcast<f32>(bits);
}

fn frit_is_nan(x: f32) -> bool {
    return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u;
}

fn frit_is_finite(x: f32) -> bool {
    return (bitcast<u32>(x) & 0x7fffffffu) < 0x7f800000u;
}

fn frit_with_sign(size: f32, signed_value: f32) -> f32 {
    return bitcast<f32>((bitcast<u32>(size) & 0x7fffffffu) | (bitcast<u32>(signed_value) & 0x80000000u));
}

// Devices multiply by a reciprocal, which can leave 21 / 7 just under 3. The remainder of the significands says by how
// many units in the last place. It is found in integers, since a compiler may take a - a / b * b to be zero.
fn frit_div(a: f32, b: f32) -> f32 {
    let bits = bitcast<vec3<u32>>(vec3(a, b, a / b));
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

fn frit_rem(a: f32, b: f32) -> f32 {
    var rest = fma(-trunc(frit_div(abs(a), abs(b))), abs(b), abs(a));
    rest = select(rest, rest + abs(b), rest < 0.0);
    rest = select(rest, a, abs(a) < abs(b));
    return select(frit_with_sign(rest, a), frit_float(0x7fc00000u), b == 0.0 || !frit_is_finite(a) || frit_is_nan(b));
}

fn frit_log(x: f32) -> f32 {
    let special = select(frit_float(0x7fc00000u), frit_float(0xff800000u), x == 0.0);
    return select(select(log(x), x, !frit_is_finite(x)), special, x <= 0.0);
}

// log(1 + x) = 2 atanh(x / (2 + x)), whose series is short near zero.
fn frit_log1p(x: f32) -> f32 {
    let s = x / (2.0 + x);
    let t = s * s;
    return select(frit_log(1.0 + x), 2.0 * s * (1.0 + t * (1.0 / 3.0 + t * (1.0 / 5.0 + t / 7.0))), abs(x) < 0.25);
}

fn frit_pow(base: f32, exponent: f32) -> f32 {
    let is_whole = floor(exponent) == exponent;
    let is_odd = is_whole && floor(exponent * 0.5) != exponent * 0.5;
    var size = exp(exponent * frit_log(abs(base)));
    // Small whole powers are exact, as they are elsewhere.
    if (is_whole && abs(exponent) <= 64.0) {
        var square = abs(base);
        size = 1.0;
        for (var rest = u32(abs(exponent)); rest != 0u; rest >>= 1u) {
            size = select(size, size * square, (rest & 1u) == 1u);
            square *= square;
        }
        size = select(size, frit_div(1.0, size), exponent < 0.0);
    }
    size = select(size, 1.0, abs(base) == 1.0);
    let power = select(size, frit_with_sign(size, base), is_odd);
    return select(power, frit_float(0x7fc00000u), base < 0.0 && !is_whole && frit_is_finite(base));
}

// The same angle between -pi and pi. The first two parts of 2 pi have few bits, so their products are exact.
fn frit_angle(x: f32) -> f32 {
    let turns = round(x * 0.15915494);
    return fma(turns, -3.0199160e-7, fma(turns, -1.9350052e-3, fma(turns, -6.28125, x)));
}

fn frit_sin(x: f32) -> f32 {
    let t = x * x;
    return select(sin(frit_angle(x)), x * (1.0 - t * (1.0 / 6.0 - t / 120.0)), abs(x) < 0.125);
}

fn frit_cos(x: f32) -> f32 {
    return cos(frit_angle(x));
}

fn frit_tan(x: f32) -> f32 {
    return frit_sin(x) / frit_cos(x);
}

fn frit_atan(x: f32) -> f32 {
    return select(atan(x), x, frit_is_nan(x));
}

fn frit_asin(x: f32) -> f32 {
    return select(2.0 * atan(x / (1.0 + sqrt((1.0 - x) * (1.0 + x)))), frit_float(0x7fc00000u), !(abs(x) <= 1.0));
}

fn frit_acos(x: f32) -> f32 {
    let angle = 2.0 * frit_asin(sqrt(max(1.0 - abs(x), 0.0) * 0.5));
    return select(select(angle, 3.14159265 - angle, x < 0.0), frit_float(0x7fc00000u), abs(x) > 1.0 || frit_is_nan(x));
}

fn frit_cosh(x: f32) -> f32 {
    return 0.5 * (exp(x) + exp(-x));
}

fn frit_sinh(x: f32) -> f32 {
    let t = x * x;
    return select(0.5 * (exp(x) - exp(-x)), x * (1.0 + t * (1.0 / 6.0 + t * (1.0 / 120.0 + t / 5040.0))), abs(x) < 0.5);
}

fn frit_tanh(x: f32) -> f32 {
    let t = x * x;
    let near = x * (1.0 - t * (1.0 / 3.0 - t * (2.0 / 15.0 - t * (17.0 / 315.0))));
    let far = frit_with_sign(1.0 - 2.0 / (exp(2.0 * min(abs(x), 20.0)) + 1.0), x);
    return select(far, near, abs(x) < 0.2 || frit_is_nan(x));
}

fn frit_asinh(x: f32) -> f32 {
    let size = abs(x);
    let near = frit_log1p(size + size * size / (1.0 + sqrt(1.0 + size * size)));
    return frit_with_sign(select(near, frit_log(size) + 0.69314718, size > 1e4), x);
}

fn frit_acosh(x: f32) -> f32 {
    let near = frit_log1p(x - 1.0 + sqrt((x - 1.0) * (x + 1.0)));
    return select(select(near, frit_log(x) + 0.69314718, x > 1e4), frit_float(0x7fc00000u), x < 1.0);
}

fn frit_atanh(x: f32) -> f32 {
    return 0.5 * (frit_log1p(x) - frit_log1p(-x));
}

// Taylor's series near zero, and beyond it formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7.
fn frit_erf(x: f32) -> f32 {
    let s = x * x;
    let near = 1.12837917 * x * (1.0 - s * (1.0 / 3.0 - s * (1.0 / 10.0 - s * (1.0 / 42.0 - s / 216.0))));
    let t = 1.0 / (1.0 + 0.3275911 * abs(x));
    let tail = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    return select(frit_with_sign(1.0 - tail * exp(-s), x), near, abs(x) < 0.35 || frit_is_nan(x));
}

// The bits of the nearest f16, with ties to even. Some devices truncate in pack2x16float.
fn frit_half(x: f32) -> u32 {
    let bits = bitcast<u32>(x) & 0x7fffffffu;
    let normal = (bits - 0x38000000u + 0xfffu + ((bits >> 13u) & 1u)) >> 13u;
    let subnormal = u32(round(bitcast<f32>(min(bits, 0x38800000u)) * 16777216.0));
    let size = select(select(min(normal, 0x7c00u), 0x7e00u, bits > 0x7f800000u), subnormal, bits < 0x38800000u);
    return size | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}

fn frit_brain_float(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    return select(bits + 0x7fffu + ((bits >> 16u) & 1u), bits | 0x400000u, frit_is_nan(x)) >> 16u;
}
