use frit::{DType, Device, Graph, Profile, Reduce, Tensor};

use crate::decoders::{PADDED, capacities, check_against_the_reference, count_bindings};
use crate::{assert_close, random};

#[test]
fn every_spelling_of_a_cache_gives_the_reference_answers() {
    for name in PADDED.into_iter().chain(["concat_with_weights"]) {
        for fusion in [true, false] {
            check_against_the_reference(name, Device::Cpu, &Profile::default().with_fusion(fusion));
        }
    }
}

#[test]
fn a_decode_loop_is_bound_once_for_each_capacity() {
    for name in PADDED {
        assert_eq!(count_bindings(name, Device::Cpu)[0], capacities(name), "{name}");
    }
}

#[test]
fn a_cache_that_cannot_be_padded_still_grows_in_place() {
    assert_eq!(count_bindings("concat_with_weights", Device::Cpu)[0], 256);
}

/// Each operator that reads across the padding must leave it out, whatever it holds.
#[test]
fn padding_has_no_effect() -> frit::Result<()> {
    let mut g = Graph::new();
    let past = g.input("past", DType::F32, [3.into(), "rows".into()])?;
    let (new, at) = (g.input("new", DType::F32, [3.into(), "count".into()])?, g.input("at", DType::I64, [2.into()])?);
    let present = g.concat(&[past, new, new], 1)?;
    // Zeros become infinities.
    let inverse = g.constant(Tensor::scalar(1f32)).and_then(|one| g.div(one, present))?;
    let (turned, weights) = (g.transpose(inverse, &[1, 0])?, g.softmax(inverse, 1)?);
    let longer = g.concat(&[new, inverse, past], 1)?;
    let results = [
        g.reduce(inverse, &[1], Reduce::Sum)?,
        g.reduce(inverse, &[0, 1], Reduce::Max)?,
        g.matmul(weights, turned)?,
        g.gather(inverse, at, 1)?,
        g.gather(longer, at, 1)?,
        g.reduce(longer, &[1], Reduce::Sum)?,
    ];
    results.into_iter().zip(0..).try_for_each(|(result, number)| g.output(&format!("y{number}"), result))?;
    g.output("present", present)?;

    let mut pair =
        [Device::Cpu, Device::Reference].map(|device| g.compile(device, Profile::default()).unwrap().session());
    pair.iter_mut().try_for_each(|session| session.feed_back("present", "past", random(0, &[3, 1])))?;
    for step in 1..30 {
        let values = random(step, &[3, 1 + step as usize % 3]);
        let values = Tensor::new(values.shape(), values.values::<f32>()?.iter().map(|x| x + 2.0).collect())?;
        let inputs = [("new", values), ("at", Tensor::new(&[2], vec![-1, step as i64])?)];
        let [found, expected] = pair.each_mut().map(|session| session.run(&inputs).unwrap());
        (0..results.len()).map(|number| format!("y{number}")).for_each(|y| assert_close(&found[&*y], &expected[&*y]));
    }
    // Inside the capacity, but past the end.
    let inputs = [("new", random(0, &[3, 1])), ("at", Tensor::new(&[2], vec![0i64, 125])?)];
    let [found, expected] = pair.each_mut().map(|session| session.run(&inputs).unwrap_err().to_string());
    assert!(found.contains("index 125") && expected.contains("index 125"), "{found}");
    Ok(())
}
