//! One segment of a program at given sizes: where its buffers lie, and the numbers of its launches.

use std::ops::Range;

use frit_ir::{Bytes, Context, Dim, Result, Signature, Sizes, byte_size, ensure};
use rustc_hash::FxHashMap;

use super::autotune::{self, Decision, Selection};
use super::loaded::{Loaded, Method};
use crate::driver::ALIGNMENT;
use crate::kernels::Kernels;

/// Kernels count elements in 32 bits, and take a position that has wrapped as negative.
const MOST_ELEMENTS: usize = i32::MAX as usize - (1 << 20);

/// A launch with nothing left to decide but its memory.
#[derive(Clone)]
pub struct Dispatch {
    pub step: usize,
    pub unique: usize,
    /// Its position among the unique step's launches.
    pub launch: usize,
    pub groups: usize,
    pub arguments: Vec<u32>,
    /// The bytes of each of the step's scratch buffers.
    pub scratch: Vec<Range<usize>>,
}

pub enum Stage {
    /// These dispatches, in one recording.
    Device(Range<usize>),
    /// The dispatches of each candidate for one step, and what the fastest will be kept under.
    Autotune(Vec<Range<usize>>, Signature),
    /// This step, and why it has no kernel.
    Host(usize, String),
}

/// What the steps of one unique step do at a binding's sizes.
enum Work {
    Nothing,
    Dispatches(Vec<Dispatch>),
    Autotune(Vec<Vec<Dispatch>>, Signature),
    TooLarge,
}

#[derive(Default)]
pub struct Binding {
    /// The sizes that it is for.
    pub sizes: Sizes,
    /// For each buffer in this segment's chunk of the arena, its piece and its offset there.
    pub places: FxHashMap<usize, (usize, usize)>,
    /// The size of each piece. A chunk has several if the device cannot allocate it whole.
    pub pieces: Vec<usize>,
    /// The outputs whose shapes become known in this segment, by position.
    pub outputs: Vec<(usize, Vec<usize>)>,
    /// What the chunk and those outputs take.
    pub bytes: usize,
    pub scratch_bytes: usize,
    pub stages: Vec<Stage>,
    pub dispatches: Vec<Dispatch>,
    /// The most candidates that any step has.
    pub candidates: usize,
}

impl Binding {
    pub fn new(loaded: &Loaded, segment: usize, sizes: &Sizes, selection: Selection) -> Result<Self> {
        let program = &loaded.program;
        program.test_sizes(segment, sizes)?;
        let mut binding =
            Self { sizes: sizes.clone(), outputs: program.output_shapes(segment, sizes)?, ..Self::default() };
        binding.plan(loaded, segment)?;
        for (position, shape) in &binding.outputs {
            binding.bytes = binding.bytes.saturating_add(byte_size(program.outputs[*position].ty.dtype, shape)?);
        }
        let mut works: Vec<Option<Work>> = loaded.unique_steps.iter().map(|_| None).collect();
        for position in program.segments[segment].clone() {
            match &loaded.methods[position] {
                Method::Host { reason, .. } => binding.stages.push(Stage::Host(position, reason.clone())),
                &Method::Kernels(unique) => {
                    let work = match works[unique].take() {
                        Some(work) => work,
                        None => binding.work(loaded, unique, selection).context(|| program.steps[position].label())?,
                    };
                    binding.add_step(position, works[unique].insert(work));
                }
            }
        }
        Ok(binding)
    }

    /// Whether it times candidates, and so serves only one run.
    pub fn is_tuning(&self) -> bool {
        self.stages.iter().any(|stage| matches!(stage, Stage::Autotune(..)))
    }

    fn plan(&mut self, loaded: &Loaded, segment: usize) -> Result<()> {
        let (program, piece) = (&loaded.program, loaded.capabilities.allocation_bytes / ALIGNMENT * ALIGNMENT);
        let plan = loaded.planner.plan_in_pieces(program, segment, &self.sizes, ALIGNMENT, piece)?;
        loaded.planner.check(program, segment, &plan, &self.sizes)?;
        self.pieces.push(0);
        for (buffer, offset) in plan.offsets {
            let bytes = program.buffers[buffer.0].padded_bytes(&self.sizes)?;
            let (needed, most) = (Bytes(bytes), Bytes(piece));
            ensure!(
                bytes <= piece,
                Memory,
                "a tensor takes {needed}, and the GPU holds none above {most}: use smaller inputs"
            );
            let (index, offset) = if bytes == 0 { (0, 0) } else { (offset / piece, offset % piece) };
            self.pieces.resize(self.pieces.len().max(index + 1), 0);
            self.pieces[index] = self.pieces[index].max(offset + bytes);
            self.places.insert(buffer.0, (index, offset));
        }
        self.bytes = self.pieces.iter().sum();
        Ok(())
    }

    fn add_step(&mut self, step: usize, work: &Work) {
        let mut append = |dispatches: &Vec<Dispatch>| {
            let start = self.dispatches.len();
            self.dispatches.extend(dispatches.iter().map(|dispatch| Dispatch { step, ..dispatch.clone() }));
            start..self.dispatches.len()
        };
        match (work, self.stages.last_mut()) {
            (Work::Nothing, _) => {}
            (Work::Dispatches(dispatches), Some(Stage::Device(earlier))) => earlier.end = append(dispatches).end,
            (Work::Dispatches(dispatches), _) => self.stages.push(Stage::Device(append(dispatches))),
            (Work::Autotune(candidates, key), _) => {
                self.stages.push(Stage::Autotune(candidates.iter().map(append).collect(), *key));
            }
            (Work::TooLarge, _) => {
                self.stages.push(Stage::Host(step, "a tensor is larger than a kernel can address".to_owned()));
            }
        }
    }

    /// The steps of a unique step have the same views on buffers of the same sizes, so what is proved of one holds for all.
    fn work(&mut self, loaded: &Loaded, position: usize, selection: Selection) -> Result<Work> {
        let (program, unique) = (&loaded.program, &loaded.unique_steps[position]);
        let step = &program.steps[unique.steps[0]];
        let placements = step.views().map(|view| program.place(view, &self.sizes)).collect::<Result<Vec<_>>>()?;
        if placements[placements.len() - step.outputs.len()..].iter().all(|output| output.span.is_empty()) {
            return Ok(Work::Nothing);
        }
        let fits =
            |count: usize, size: usize| count <= MOST_ELEMENTS && count * size <= loaded.capabilities.range_bytes;
        let mut is_addressable = placements.iter().all(|placement| fits(placement.shape.iter().product(), 0));
        for buffer in step.views().map(|view| program.buffer(view)) {
            is_addressable &= fits(self.sizes.length(&buffer.count)?, buffer.dtype.size());
        }
        if !is_addressable {
            return Ok(Work::TooLarge);
        }

        let (mut offered, mut candidates) = (Vec::new(), Vec::new());
        for launches in autotune::alternatives(&unique.kernels, &self.sizes)? {
            let dispatches = self.dispatches(loaded, position, &launches)?;
            if dispatches.iter().flat_map(|dispatch| &dispatch.scratch).all(|range| fits(range.len() / 4, 4)) {
                offered.push(launches);
                candidates.push(dispatches);
            }
        }
        if candidates.is_empty() {
            return Ok(Work::TooLarge);
        }
        self.candidates = self.candidates.max(candidates.len());
        let decision = autotune::decide(&loaded.gpu, selection, (unique, step), &offered, &self.sizes)?;
        if let Decision::Take(index) = decision {
            candidates = vec![candidates.swap_remove(index)];
        }
        let scratch = candidates.iter().flatten().flat_map(|dispatch| &dispatch.scratch);
        self.scratch_bytes = scratch.map(|range| range.end).fold(self.scratch_bytes, usize::max);
        Ok(match decision {
            Decision::Take(_) => Work::Dispatches(candidates.swap_remove(0)),
            Decision::Time(key) => Work::Autotune(candidates, key),
        })
    }

    /// These launches of a unique step, with room for the scratch buffers that they use.
    fn dispatches(&self, loaded: &Loaded, unique: usize, launches: &[usize]) -> Result<Vec<Dispatch>> {
        let (sizes, mut dispatches, step) = (&self.sizes, Vec::new(), loaded.unique_steps[unique].steps[0]);
        let kernels: &Kernels = &loaded.unique_steps[unique].kernels;
        let (mut scratch, mut end) = (vec![0..0; kernels.scratch.len()], 0usize);
        for &position in launches {
            let launch = &kernels.launches[position];
            for index in launch.buffers.iter().filter_map(|buffer| buffer.0.checked_sub(loaded.program.buffers.len())) {
                if scratch[index].is_empty() {
                    let ty = &kernels.scratch[index];
                    scratch[index] = end..end.saturating_add(byte_size(ty.dtype, &sizes.shape(&ty.shape)?)?);
                    end = scratch[index].end.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX);
                }
            }
            let word = |dim: &Dim| sizes.value(dim).map(|value| value as u32);
            let (groups, arguments) =
                (sizes.length(&launch.groups)?, launch.arguments.iter().map(word).collect::<Result<_>>()?);
            if groups > 0 {
                dispatches.push(Dispatch {
                    step,
                    unique,
                    launch: position,
                    groups,
                    arguments,
                    scratch: scratch.clone(),
                });
            }
        }
        Ok(dispatches)
    }
}
