//! Requests whose sizes change every time, as a server gets them.

use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::{Duration, Instant};

use frit::Outputs;
use frit_ir::Result;

use crate::dummy_inputs::{axes, axis_name, complete};
use crate::feed::Feed;
use crate::runner::{Runner, arguments};

/// A named axis, and the lengths that it takes. It parses from `NAME=LOW..HIGH`, with both ends included.
#[derive(Clone, Debug)]
pub struct Stream {
    axis: String,
    lengths: RangeInclusive<u32>,
}

impl FromStr for Stream {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (axis, range) = text.rsplit_once('=')?;
            let (low, high) = range.split_once("..")?;
            Some(Self { axis: axis.to_owned(), lengths: low.parse().ok()?..=high.parse().ok()? })
        };
        let stream = parse().filter(|stream| stream.lengths.start() < stream.lengths.end());
        stream.ok_or("it must be a name, `=` and two rising whole numbers, such as sequence=8..512")
    }
}

impl Stream {
    /// The axis, and its length in the first request.
    pub fn first(&self) -> (String, usize) {
        (self.axis.clone(), *self.lengths.start() as usize)
    }

    /// The lengths of the later requests. They jump about, and each comes once before any comes again.
    fn lengths(&self) -> impl Iterator<Item = usize> + use<> {
        fn divisor(a: u64, b: u64) -> u64 {
            if b == 0 { a } else { divisor(b, a % b) }
        }
        let low = u64::from(*self.lengths.start());
        let count = u64::from(*self.lengths.end()) - low + 1;
        let jump = (count * 618 / 1000..).find(|&jump| divisor(jump, count) == 1).unwrap_or(1);
        std::iter::successors(Some(jump), move |at| Some((at + jump) % count)).map(move |at| (low + at) as usize)
    }
}

/// A stream under way.
pub(crate) struct Requests {
    axis: String,
    lengths: Box<dyn Iterator<Item = usize>>,
    /// The other named axes of the inputs that are made anew, with their lengths.
    others: Vec<(String, usize)>,
    /// The inputs that do not have the axis.
    constant: Feed,
    outputs: Outputs,
    #[cfg(feature = "gpu")]
    on_device: [Vec<frit::gpu::DeviceTensor>; 2],
}

impl Requests {
    /// The requests that follow `first`.
    pub fn new(stream: &Stream, model: &Runner, first: &Feed) -> Self {
        let (mut others, mut constant) = (Vec::new(), Feed::default());
        for (name, value) in &first.values {
            let names = model.input(name).into_iter().flat_map(|port| {
                let axes = axes(&port.declared).unwrap_or_default().iter().enumerate();
                axes.map(|(position, axis)| axis_name(port, position, axis))
            });
            let lengths = value.tensors().first().map_or(&[][..], |tensor| tensor.shape());
            let named = names.zip(lengths).filter_map(|(name, &length)| Some((name?, length)));
            match named.partition::<Vec<_>, _>(|(name, _)| *name == stream.axis) {
                (varying, _) if varying.is_empty() => constant.values.push((name.clone(), value.clone())),
                (_, fixed) => others.extend(fixed),
            }
        }
        Self {
            axis: stream.axis.clone(),
            lengths: Box::new(stream.lengths()),
            others,
            constant,
            outputs: Outputs::default(),
            #[cfg(feature = "gpu")]
            on_device: Default::default(),
        }
    }

    /// Makes up the next request, and gives the time of its run alone.
    pub fn time_next(&mut self, model: &mut Runner) -> Result<Duration> {
        let mut feed = Feed { values: self.constant.values.clone(), notes: Vec::new() };
        let varying = self.lengths.next().map(|length| (self.axis.clone(), length));
        complete(&mut feed, model, &self.others.iter().cloned().chain(varying).collect::<Vec<_>>())?;
        let inputs = arguments(&feed);
        #[cfg(feature = "gpu")]
        if matches!(model.program().device(), frit::Device::Cuda(_) | frit::Device::Wgpu(_)) {
            return self.time_on_device(model, &inputs);
        }
        let start = Instant::now();
        model.session.run_into(&inputs, &mut self.outputs).map(|()| start.elapsed())
    }

    #[cfg(feature = "gpu")]
    fn time_on_device(&mut self, model: &mut Runner, inputs: &[(&str, frit::Data)]) -> Result<Duration> {
        let (gpu, [copies, outputs]) = (frit::gpu::Gpu::open(model.program().device())?, &mut self.on_device);
        for (position, (name, data)) in inputs.iter().enumerate() {
            let frit::Data::Tensor(tensor) = data else {
                frit_ir::bail!(Unsupported, "input {name:?} is no tensor, and only those stay on a GPU")
            };
            match copies.get_mut(position) {
                Some(copy) => copy.write(tensor.view())?,
                None => copies.push(gpu.upload(tensor.view())?),
            }
        }
        let named: Vec<_> = inputs.iter().map(|(name, _)| *name).zip(&*copies).collect();
        let start = Instant::now();
        model.session.run_on_device(&named, outputs).map(|()| start.elapsed())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_comes_once_in_a_round() {
        for (text, low, high) in [("n=8..512", 8, 512), ("a=b=0..1", 0, 1), ("n=1..10", 1, 10)] {
            let mut lengths: Vec<_> = text.parse::<Stream>().unwrap().lengths().take(high - low + 1).collect();
            assert_eq!(lengths.last(), Some(&low));
            lengths.sort_unstable();
            assert!(lengths.into_iter().eq(low..=high));
        }
        assert!(["n=8", "n=9..9", "8..9", "n=-1..4"].iter().all(|text| text.parse::<Stream>().is_err()));
    }
}
