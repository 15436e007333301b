//! Runs an ONNX model, on several requests at once where that provably changes nothing but rounding.

use std::time::Duration;

use frit::{CancelToken, DType, Data, Error, ErrorKind, Program, Result, Session, Tensor};

use crate::batcher::Work;
use crate::metrics::ModelMetrics;

/// The most rows of a joined run, and the most bytes of its inputs.
const MOST_ROWS: usize = 64;
const MOST_BYTES: usize = 8 << 20;

/// After a run that needed more memory than this, it is given back.
const MOST_KEPT: usize = 1 << 30;

pub struct Job {
    /// In the model's order.
    pub inputs: Vec<Tensor>,
    pub cancel: CancelToken,
}

impl Job {
    /// The length of its inputs' first axes, if they agree and have elements.
    fn rows(&self) -> Option<usize> {
        let rows = *self.inputs.first()?.shape().first()?;
        self.inputs
            .iter()
            .all(|input| input.shape().first() == Some(&rows) && !input.shape().contains(&0))
            .then_some(rows)
    }
}

pub struct Running {
    session: Session,
    has_independent_rows: bool,
    metrics: ModelMetrics,
}

impl Running {
    pub fn new(program: &Program, timeout: Option<Duration>, metrics: &ModelMetrics) -> Self {
        let mut session = program.session();
        session.set_timeout(timeout);
        Self { session, has_independent_rows: program.model().has_independent_rows(), metrics: metrics.clone() }
    }

    /// Each output that is a tensor. A classifier's probabilities by class count as one, with a column for each.
    fn compute(&mut self, inputs: Vec<Tensor>, cancel: Option<CancelToken>) -> Result<Vec<Option<Tensor>>> {
        let program = self.session.program().clone();
        let _timer = self.metrics.run_time.start_timer();
        self.session.set_cancel_token(cancel);
        let outputs =
            self.session.run(Vec::from_iter(program.model().inputs().iter().map(frit::Port::name).zip(inputs)));
        if self.session.memory_bytes() > MOST_KEPT {
            self.session.release_memory();
        }
        let tensor = |data| {
            if let Data::Tensor(tensor) | Data::Maps { values: tensor, .. } = data { Some(tensor) } else { None }
        };
        Ok(outputs?.into_vec().into_iter().map(tensor).collect())
    }
}

fn with_rows(shape: &[usize], rows: usize) -> Vec<usize> {
    [&[rows], &shape[1..]].concat()
}

fn join(parts: &[&Tensor], rows: usize) -> Result<Tensor> {
    let (dtype, shape) = (parts[0].dtype(), with_rows(parts[0].shape(), rows));
    if dtype == DType::String {
        return Tensor::from_strings(
            &shape,
            parts.iter().map(|part| part.strings()).collect::<Result<Vec<_>>>()?.into_iter().flatten(),
        );
    }
    Tensor::from_bytes(dtype, &shape, &Vec::from_iter(parts.iter().map(|part| part.bytes())).concat())
}

/// `rows` of the `total`, from `first` on.
fn cut(whole: &Tensor, [first, rows, total]: [usize; 3]) -> Result<Tensor> {
    if whole.shape().first() != Some(&total) {
        return Err(Error::new(ErrorKind::Internal, "an output lacks the rows of a joined run"));
    }
    let (shape, each) = (with_rows(whole.shape(), rows), whole.shape()[1..].iter().product::<usize>());
    if whole.dtype() == DType::String {
        return Tensor::from_strings(&shape, whole.strings()?.skip(first * each).take(rows * each));
    }
    let size = whole.bytes().len() / total;
    Tensor::from_bytes(whole.dtype(), &shape, &whole.bytes()[first * size..][..rows * size])
}

impl Work for Running {
    type Input = Job;
    type Output = Vec<Option<Tensor>>;

    fn share(&self, job: &Job) -> f64 {
        let bytes: usize = job.inputs.iter().map(|input| input.bytes().len()).sum();
        f64::max(job.rows().unwrap_or(MOST_ROWS) as f64 / MOST_ROWS as f64, bytes as f64 / MOST_BYTES as f64)
    }

    fn joins(&self, first: &Job, other: &Job) -> bool {
        let are_alike = |(a, b): (&Tensor, &Tensor)| a.dtype() == b.dtype() && a.shape()[1..] == b.shape()[1..];
        self.has_independent_rows
            && first.rows().and(other.rows()).is_some()
            && first.inputs.iter().zip(&other.inputs).all(are_alike)
    }

    fn run(&mut self, jobs: &[&Job]) -> Result<Vec<Self::Output>> {
        let rows: Vec<_> = jobs.iter().map(|job| job.rows().unwrap_or(1)).collect();
        let (total, mut first) = (rows.iter().sum(), 0);
        self.metrics.batch_size.observe(total as f64);
        if let [job] = jobs {
            return self.compute(job.inputs.clone(), Some(job.cancel.clone())).map(|outputs| vec![outputs]);
        }
        let joined =
            (0..jobs[0].inputs.len()).map(|at| join(&Vec::from_iter(jobs.iter().map(|job| &job.inputs[at])), total));
        let outputs = self.compute(joined.collect::<Result<_>>()?, None)?;
        let own = |rows: usize| {
            first += rows;
            outputs
                .iter()
                .map(|output| output.as_ref().map(|whole| cut(whole, [first - rows, rows, total])).transpose())
                .collect()
        };
        rows.into_iter().map(own).collect()
    }
}
