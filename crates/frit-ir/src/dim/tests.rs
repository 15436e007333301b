use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::divide::floor_quotient;
use super::*;

#[test]
fn equal_sizes_have_one_spelling() {
    let (a, b) = (Dim::from("a"), Dim::from("b"));
    assert_eq!((&a + &b) * (&a - &b), &a * &a - &b * &b);
    assert_eq!(((&a + &b) * &a * 6).div_floor((&a + &b) * 2), &a * 3);
    assert_eq!((&a + 1).div_floor(2).div_ceil(2), (&a + 3).div_floor(4));
    assert_eq!(a.minimum(i64::MAX).maximum(0), a);
    assert_eq!(a.minimum(512).minimum(&a), a.minimum(512));
    assert_eq!((&a * 2 - &b + 3).to_string(), "2*a-b+3");
}

#[test]
fn overflow_and_runaway_growth_are_invalid() {
    assert!(!(Dim::from(i64::MAX) + 1).is_valid());
    assert!(!Dim::from("a").div_floor(0).is_valid());
    let nested = (0..1000).fold(Dim::from("a"), |dim, step| (dim * Dim::from("b") - step).maximum(Dim::from("c")));
    assert!(!nested.is_valid());
}

#[test]
fn equations_are_solved_without_division() {
    let (total, past) = (Dim::from("total"), Dim::from("past"));
    assert_eq!((&total - &past * 2).solutions(), [(total.clone(), &past * 2)]);
    assert_eq!((&total - total.minimum(9)).solutions(), [(total.minimum(9), total)]);
}

/// A random expression, and its value worked out directly.
fn random(rng: &mut SmallRng, sizes: &Sizes, depth: u32) -> (Dim, i64) {
    if depth == 0 {
        let (symbol, value) = &sizes.entries()[rng.random_range(0..3)];
        let number = rng.random_range(-4..9);
        return if rng.random() { (symbol.clone().into(), *value) } else { (number.into(), number) };
    }
    let shallower = rng.random_range(0..depth);
    let ((a, x), (b, y)) = (random(rng, sizes, depth - 1), random(rng, sizes, shallower));
    assert!(!a.is_at_most(&b) || x <= y, "{a} <= {b} with {sizes}");
    match rng.random_range(0..7) {
        0 => (a - b, x - y),
        1 => (a * b, x * y),
        2 => (a.minimum(b), x.min(y)),
        3 => (a.maximum(b), x.max(y)),
        4 | 5 if y != 0 => (a.div_floor(b), floor_quotient(x, y).unwrap()),
        _ => (a + b, x + y),
    }
}

#[test]
fn simplification_keeps_the_value() {
    let mut rng = SmallRng::seed_from_u64(1);
    for _ in 0..5000 {
        let mut sizes = Sizes::default();
        sizes.set(&Symbol::Input("a".into()), rng.random_range(0..12));
        sizes.set(&Symbol::Count(0), rng.random_range(0..12));
        sizes.set(&Symbol::Integer(1), rng.random_range(-9..9));
        let (dim, value) = random(&mut rng, &sizes, 4);
        assert_eq!(sizes.value(&dim), Ok(value), "{dim} with {sizes}");
    }
}
