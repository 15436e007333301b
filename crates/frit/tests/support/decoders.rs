//! Drives the decoders of `tests/decoders`, and holds a session's state to the reference interpreter's.

use std::fmt::{Debug, Write};
use std::sync::{Arc, Mutex};

use frit::{DType, Device, ErrorKind, Model, Profile, Session, Tensor};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

/// Those whose every shape can be padded to the capacity.
pub const PADDED: [&str; 4] = ["concat", "grouped_query", "grouped_query_with_lengths", "tensor_scatter"];
const CACHES: [&str; 4] = ["key0", "value0", "key1", "value1"];

/// The rows of a cache that is written at positions, and does not grow.
const FIXED_ROWS: usize = 300;

pub struct Decoder {
    pub session: Session,
    /// For each sequence, whether each position so far holds a token.
    mask: Vec<Vec<i64>>,
}

impl Decoder {
    pub fn new(name: &str, device: Device, profile: Profile, batch: usize) -> Self {
        let model = Model::open(format!("{}/../../tests/decoders/{name}.onnx", env!("CARGO_MANIFEST_DIR"))).unwrap();
        let mut session = model.compile(device, profile).unwrap().session();
        let empty = Tensor::zeros(DType::F32, &[batch, 2, if name == "tensor_scatter" { FIXED_ROWS } else { 0 }, 8]);
        for cache in CACHES {
            session.feed_back(&format!("present_{cache}"), &format!("past_{cache}"), empty.clone().unwrap()).unwrap();
        }
        Self { session, mask: vec![Vec::new(); batch] }
    }

    /// The inputs for `count` more positions. In the last sequence, the last `padding` of them hold no token.
    pub fn next(&mut self, count: usize, padding: usize) -> Vec<(&'static str, Tensor)> {
        let (batch, total) = (self.mask.len(), self.mask[0].len() + count);
        self.mask.iter_mut().for_each(|row| row.resize(total, 1));
        self.mask[batch - 1][total - padding..].fill(0);
        let ids = (0..batch * count).map(|at| ((at + total) * 7 % 11) as i64).collect();
        let last = self.mask.iter().map(|row| row.iter().sum::<i64>() as i32 - 1).collect();
        let mut inputs = vec![
            ("input_ids", Tensor::new(&[batch, count], ids).unwrap()),
            ("attention_mask", Tensor::new(&[batch, total], self.mask.concat()).unwrap()),
            ("seqlens_k", Tensor::new(&[batch], last).unwrap()),
            ("total_sequence_length", Tensor::scalar(total as i32)),
        ];
        inputs.retain(|(name, _)| self.session.program().model().inputs().iter().any(|port| port.name() == *name));
        inputs
    }

    fn state(&self) -> [Tensor; 4] {
        CACHES.map(|cache| self.session.state(&format!("past_{cache}")).unwrap())
    }
}

#[track_caller]
fn assert_close(found: &Tensor, expected: &Tensor, context: &str) {
    assert_eq!(found.shape(), expected.shape(), "{context}");
    let [found, expected] = [found, expected].map(|tensor| tensor.values::<f32>().unwrap());
    let worst = found.iter().zip(&*expected).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp);
    assert!(worst.is_none_or(|worst| worst < 1e-4), "{context}: {worst:?}");
}

/// A padded prompt, single tokens, failed runs and a second prompt across a change of capacity.
pub fn check_against_the_reference(name: &str, device: Device, profile: &Profile) {
    let mut pair = [device, Device::Reference].map(|device| Decoder::new(name, device, profile.clone(), 2));
    let steps = [(5, 2), (1, 0), (1, 0), (1, 0), (54, 0), (1, 0), (1, 0), (1, 0), (1, 0), (3, 0), (1, 0)];
    for (step, (count, padding)) in steps.into_iter().enumerate() {
        let context = format!("{name} on {device}, step {step}");
        let [found, expected] = pair.each_mut().map(|decoder| {
            // That model writes from the last token back, so it takes no padding.
            let inputs = decoder.next(count, if name == "tensor_scatter" { 0 } else { padding });
            if step % 4 == 2 {
                let (before, mut wrong) = (decoder.state(), inputs.clone());
                wrong[0].1 = Tensor::new(&[2, 1], vec![3i64, 11]).unwrap();
                let error = decoder.session.run(wrong).unwrap_err();
                assert!(error.kind() == ErrorKind::Input && error.to_string().contains("index 11"), "{error}");
                assert_eq!(decoder.state(), before, "{context}");
            }
            decoder.session.run(inputs).unwrap()["states"].clone()
        });
        assert_close(&found, &expected, &context);
        pair[0].state().iter().zip(pair[1].state()).for_each(|(a, b)| assert_close(a, &b, &context));
    }
}

/// The messages that Frit logs while `work` runs on this thread.
fn log_of(work: impl FnOnce()) -> String {
    struct Log(Arc<Mutex<String>>);
    impl Subscriber for Log {
        fn event(&self, event: &Event<'_>) {
            event.record(&mut |_: &_, text: &dyn Debug| writeln!(self.0.lock().unwrap(), "{text:?}").unwrap());
        }
        fn enabled(&self, metadata: &Metadata<'_>) -> bool {
            metadata.target().starts_with("frit") && *metadata.level() <= tracing::Level::DEBUG
        }
        fn new_span(&self, _: &Attributes<'_>) -> Id {
            Id::from_u64(1)
        }
        fn record(&self, _: &Id, _: &Record<'_>) {}
        fn record_follows_from(&self, _: &Id, _: &Id) {}
        fn enter(&self, _: &Id) {}
        fn exit(&self, _: &Id) {}
    }
    let log = Arc::<Mutex<String>>::default();
    // While there is only one subscriber, `tracing` lets the first thread that reaches a message turn it off for all.
    let _second = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
    tracing::subscriber::with_default(Log(Arc::clone(&log)), work);
    log.lock().unwrap().clone()
}

/// Generates 256 tokens after a prompt, and gives the numbers of bindings and of recordings that they took.
pub fn count_bindings(name: &str, device: Device) -> [usize; 2] {
    let mut decoder = Decoder::new(name, device, Profile::default(), 1);
    let mut run = |count| {
        let inputs = decoder.next(count, 0);
        decoder.session.run(inputs).unwrap();
    };
    run(7);
    let log = log_of(|| (0..256).for_each(|_| run(1)));
    assert!(!log.contains("through the host"), "{name}: {log}");
    ["bound ", "recorded "].map(|start| log.lines().filter(|line| line.starts_with(start)).count())
}

/// The capacities that those tokens pass through: 64, 128, 256 and 512, unless the cache is fixed.
pub fn capacities(name: &str) -> usize {
    if name == "tensor_scatter" { 1 } else { 4 }
}
