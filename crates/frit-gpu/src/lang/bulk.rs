//! Hopper's bulk copies of tensors (TMA), and the barriers that tell when they have landed (mbarriers). With these, some
//! warps of a workgroup can fetch while others multiply.

use frit_ir::{DType, error};

use super::{Builder, Function, Instruction, Memory, Number, Swizzled, Term, Value};

/// The bytes that a bulk copy takes along its tensor's first axis. They become one line of a [`Swizzled`].
pub const LINE_BYTES: usize = 128;

/// The most axes of a tensor that is copied from.
pub const MOST_AXES: usize = 5;

/// Where a tensor's elements are in a buffer. The innermost axis comes first, and is dense.
///
/// No length is zero. The offset and the other strides count elements, and are multiples of 16 bytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout<N> {
    /// That of the first element.
    pub offset: N,
    /// The length and the stride of each axis.
    pub axes: Vec<[N; 2]>,
}

impl<N> Layout<N> {
    /// The same with each number converted.
    pub fn map<T>(&self, convert: impl Fn(&N) -> T) -> Layout<T> {
        let axes = self.axes.iter().map(|axis| axis.each_ref().map(&convert)).collect();
        Layout { offset: convert(&self.offset), axes }
    }
}

/// Which lines of a tensor one copy takes. What lies outside the tensor reads as zero.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Tiling {
    /// A box, with these lengths of up to 256 along all axes but the first.
    Box(Vec<usize>),
    /// What one tap of a convolution meets at some successive pixels of its result. The tensor's first axis is the channels,
    /// and its last the images.
    Im2col {
        /// Up to 256. They run on from row to row and from image to image.
        pixels: usize,
        /// One for each axis in between.
        sweeps: Vec<Sweep>,
    },
}

/// The positions that a window's first tap takes along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sweep {
    /// The first.
    pub lower: i32,
    /// None is further than this beyond the axis's last element.
    pub upper: i32,
    /// From 1 to 8.
    pub stride: u32,
}

impl Tiling {
    /// The lines of one copy.
    pub fn lines(&self) -> usize {
        match self {
            Self::Box(lengths) => lengths.iter().product(),
            Self::Im2col { pixels, .. } => *pixels,
        }
    }
}

/// A tensor that a kernel copies from. The driver describes it to the device at each launch.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TensorMap {
    /// The position of its buffer.
    pub buffer: usize,
    /// 1, 2 or 4.
    pub element_bytes: usize,
    /// What one copy takes.
    pub tiling: Tiling,
    layout: Layout<Term>,
}

impl TensorMap {
    /// Its layout in a launch with these parameters.
    pub fn layout(&self, parameters: &[u32]) -> Layout<u64> {
        self.layout.map(|term| match *term {
            Term::Constant(value) => value.bits(),
            Term::Parameter(position) => parameters[position].into(),
            _ => unreachable!("the builder takes only constants and parameters"),
        })
    }
}

/// A [`TensorMap`] in its kernel.
#[derive(Clone, Copy)]
pub struct Tensor<'k> {
    address: Value<'k>,
    axes: usize,
    /// Those of one copy.
    pub bytes: usize,
}

/// Some mbarriers. Each counts arrivals and copied bytes, and starts its next *phase* when it has had all that it expects.
#[derive(Clone, Copy)]
pub struct Barriers<'k>(Memory<'k>, &'k Builder);

impl Builder {
    /// A tensor in a buffer. Its layout is made of constants and parameters.
    pub fn tensor<'k>(&'k self, buffer: Memory<'k>, layout: &Layout<Value<'k>>, tiling: Tiling) -> Tensor<'k> {
        let (layout, bytes) = (layout.map(|&number| self.term(number)), tiling.lines() * LINE_BYTES);
        let is_fixed = |term: &Term| matches!(term, Term::Constant(_) | Term::Parameter(_));
        let is_known = layout.axes.iter().flatten().chain([&layout.offset]).all(is_fixed);
        let (axes, position) = (layout.axes.len(), self.state().kernel.interface.tensors.len());
        match buffer.position() {
            Some(slot) if is_known && axes <= MOST_AXES => {
                let map = TensorMap { buffer: slot, element_bytes: buffer.dtype().size(), tiling, layout };
                self.state().kernel.interface.tensors.push(map);
            }
            _ => self.fail(error!(Invalid, "a kernel's tensor needs a buffer, and a layout that its launch knows")),
        }
        Tensor { address: self.apply(Function::TensorAddress, DType::U64, &[self.index(position)]), axes, bytes }
    }

    /// So many mbarriers, whose phases each take so many arrivals. They can be used after the next [`Builder::barrier`].
    pub fn barriers(&self, count: usize, arrivals: usize) -> Barriers<'_> {
        let memory = self.shared(DType::U64, count);
        self.when(self.thread().lt(count), || {
            self.effect(Instruction::InitBarrier, &[], &[memory.address(self.thread()), self.index(arrivals)]);
            self.publish_shared();
        });
        Barriers(memory, self)
    }

    /// Has a warpgroup give up all but `count` registers for each thread, or else wait until it can have that many.
    pub fn set_registers(&self, count: usize, is_more: bool) {
        self.effect(Instruction::SetRegisters { count, is_more }, &[], &[]);
    }

    /// Waits until all threads of the warp are here, and have finished their reads of shared memory.
    pub fn sync_warp(&self) {
        self.effect(Instruction::SyncWarp, &[], &[]);
    }

    /// A `u32` that all threads of the warp have. The compiler then knows that, and keeps it in one register for them all.
    pub fn warp_uniform(&self, value: Value<'_>) -> Value<'_> {
        let [uniform] = self.native(Instruction::Broadcast, DType::U32, &[], &[value]);
        uniform
    }
}

impl<'k> Tensor<'k> {
    /// Starts a copy to the lines from `line` on, which is a multiple of 8. Its bytes count at a barrier.
    ///
    /// `place` has the first element's coordinates. For im2col, the tap's distances from the first tap follow.
    pub fn copy(self, place: &[Value<'k>], (to, line): (Swizzled<'k>, Value<'k>), barrier: (Barriers<'k>, Value<'k>)) {
        let addresses = [to.memory.address(line * to.width), self.address, barrier.0.0.address(barrier.1)];
        line.k.effect(Instruction::CopyTensor { axes: self.axes }, &[], &[&addresses, place].concat());
    }
}

impl<'k> Barriers<'k> {
    /// Counts one arrival.
    pub fn arrive(self, index: impl Number<'k>) {
        self.1.effect(Instruction::Arrive, &[], &[self.0.address(index)]);
    }

    /// Counts one arrival, and has the phase wait for so many more bytes.
    pub fn expect(self, index: impl Number<'k>, bytes: usize) {
        self.1.effect(Instruction::ExpectBytes, &[], &[self.0.address(index), self.1.index(bytes)]);
    }

    /// Waits until this many phases are over. It may be no more than one phase away, since only its parity counts.
    pub fn wait(self, index: impl Number<'k>, phases: Value<'k>) {
        self.1.effect(Instruction::AwaitPhase, &[], &[self.0.address(index), (phases + 1) % 2]);
    }
}
