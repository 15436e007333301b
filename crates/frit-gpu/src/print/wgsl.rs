//! WGSL, which naga takes on to SPIR-V, MSL and HLSL.

use std::fmt::Write;

use frit_ir::{Binary, DType, Scalar, Unary};

use super::{Dialect, ENTRY, body, helpers, operator};
use crate::lang::{Atomic, BufferSlot, Cooperation, Fragment, Function, Kernel, Lines, Term};

struct Wgsl<'a>(&'a Kernel);

/// WGSL's smallest unit is the word, so threads that write parts of one must do so atomically.
fn is_atomic(slot: BufferSlot) -> bool {
    slot.atomic || slot.written && slot.bytes < 4
}

/// naga gives a cooperative matrix the type of the elements that it is loaded from.
fn shared_word(kernel: &Kernel) -> &'static str {
    if kernel.needs.cooperative_matrices { "vec2<f16>" } else { "u32" }
}

pub fn print(kernel: &Kernel) -> String {
    let interface = kernel.interface();
    let vectors = (interface.parameters.len() + 1).div_ceil(4);
    let mut text = format!("@group(0) @binding(0) var<uniform> launch: array<vec4<u32>, {vectors}>;\n");
    if kernel.needs.cooperative_matrices {
        // naga can't see that the threads of a workgroup go through a loop together.
        text.insert_str(0, "enable f16;\nenable wgpu_cooperative_matrix;\ndiagnostic(off, derivative_uniformity);\n");
        _ = writeln!(text, "var<workgroup> board: array<f32, {}>;", interface.board_floats);
    }
    // One allocation holds a step's inputs and its outputs, and wgpu refuses to bind it as both read-only and writable.
    for (position, &slot) in interface.buffers.iter().enumerate() {
        let unit = match slot.bytes {
            _ if is_atomic(slot) => "atomic<u32>",
            16 => "vec4<u32>",
            8 => "vec2<u32>",
            _ => "u32",
        };
        _ = writeln!(text, "@group(0) @binding({}) var<storage, read_write> b{position}: array<{unit}>;", position + 1);
    }
    if interface.shared_words > 0 {
        _ = writeln!(text, "var<workgroup> words: array<{}, {}>;", shared_word(kernel), interface.shared_words);
    }
    // The first row of workgroups is always full, and most launches have no other, so it starts with nothing to look up.
    let body = body(kernel, &Wgsl(kernel));
    _ = write!(
        text,
        "
{}@compute @workgroup_size({})
fn {ENTRY}(
    @builtin(local_invocation_index) thread_index: u32,
    @builtin(workgroup_id) position: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
) {{
    var group_index = position.x;
    if (position.y != 0u) {{
        group_index += position.y * grid.x;
        if (group_index >= launch[0][0]) {{ return; }}
    }}
",
        helpers(include_str!("library.wgsl"), &body),
        interface.threads
    );
    for position in 0..interface.parameters.len() {
        _ = writeln!(text, "    let p{position} = launch[{}][{}];", (position + 1) / 4, (position + 1) % 4);
    }
    text + &body + "}\n"
}

pub fn cooperation(Fragment(own): Fragment, operation: Cooperation, spell: impl Fn(Term) -> String) -> String {
    // The names that end in T go row by row.
    match operation {
        Cooperation::Zero => format!("var m{own} = coop_mat16x16<f32, C>();"),
        Cooperation::Clear => format!("m{own} = coop_mat16x16<f32, C>();"),
        Cooperation::Load { lines, pitch, start } => {
            let (function, role) = match lines {
                Lines::LeftRows => ("coopLoadT", 'A'),
                Lines::RightRows => ("coopLoadT", 'B'),
                Lines::RightColumns => ("coopLoad", 'B'),
            };
            format!("let m{own} = {function}<coop_mat16x16<f16, {role}>>(&words[{}], {pitch}u);", spell(start))
        }
        Cooperation::MultiplyAdd([Fragment(a), Fragment(b)]) => {
            format!("m{own} = coopMultiplyAdd(m{a}, m{b}, m{own});")
        }
        Cooperation::Post { pitch, start } => format!("coopStoreT(m{own}, &board[{}], {pitch}u);", spell(start)),
    }
}

/// The word that holds an access of one or two bytes, and the position of its lowest bit.
fn part(buffer: usize, index: &str, bytes: usize) -> (String, String) {
    (format!("b{buffer}[{index} / {}u]", 4 / bytes), format!("({index} % {}u * {}u)", 4 / bytes, 8 * bytes))
}

impl Dialect for Wgsl<'_> {
    fn constant(&self, value: Scalar) -> String {
        match value.dtype() {
            DType::Bool => value.to_string(),
            DType::U32 => format!("{value}u"),
            DType::U64 => format!("{value}lu"),
            DType::I64 if value == Scalar::lowest(DType::I64) => "i64(-9223372036854775807 - 1)".to_owned(),
            DType::F32 if value.to_f64().is_normal() => format!("({value}f)"),
            // A constant may not be infinite or NaN, and a compiler that could see one would take its use for dead code.
            // One that could see a zero would make its product with them zero too.
            DType::F32 => format!("frit_float({:#x}u)", value.bits()),
            dtype => format!("{dtype}({value})"),
        }
    }

    fn declare(&self, name: &str, _: DType, mutable: bool, value: &str) -> String {
        format!("{} {name} = {value}", if mutable { "var" } else { "let" })
    }

    fn function(&self, function: Function, (from, to): (DType, DType), args: &[String]) -> String {
        let (a, list) = (&args[0], args.join(", "));
        match function {
            Function::Unary(Unary::Neg) => format!("-{a}"),
            Function::Unary(Unary::Not) => format!("{}{a}", if to == DType::Bool { '!' } else { '~' }),
            Function::Unary(function @ (Unary::Abs | Unary::Floor | Unary::Ceil | Unary::Round)) => {
                format!("{}({a})", function.name())
            }
            Function::Unary(function) => format!("frit_{}({a})", function.name()),
            Function::Binary(Binary::Div) if to.is_float() => format!("frit_div({list})"),
            Function::Binary(function @ (Binary::Eq | Binary::Lt | Binary::Le)) if from.is_float() => {
                format!("frit_{}({list})", function.name())
            }
            Function::Binary(function @ (Binary::Min | Binary::Max)) => format!("{}({list})", function.name()),
            Function::Binary(function) => match operator(function, from) {
                Some(sign) => format!("{a} {sign} {}", args[1]),
                None => format!("frit_{}({list})", function.name()),
            },
            Function::Select => format!("select({}, {}, {a})", args[2], args[1]),
            Function::Fma => format!("fma({list})"),
            // naga extends by the sign of the result's type, and it is the argument's that counts.
            Function::Convert if (from, to) == (DType::U32, DType::I64) => format!("bitcast<i64>(u64({a}))"),
            Function::Convert if (from, to) == (DType::I32, DType::U64) => format!("bitcast<u64>(i64({a}))"),
            Function::Convert if (from, to) == (DType::Bool, DType::F32) => format!("select(frit_float(0u), 1f, {a})"),
            Function::Quantize if args.len() == 3 => format!("frit_quantize({list})"),
            Function::Quantize => format!("frit_quantize(frit_div({a}, {}), {}, {})", args[3], args[1], args[2]),
            Function::Convert | Function::ConvertShort => format!("{to}({a})"),
            Function::Bitcast => format!("bitcast<{to}>({a})"),
            // A kernel that takes an address needs tensor cores, and is never given to a device that reads WGSL.
            Function::Read | Function::Address(_) | Function::TensorAddress => a.clone(),
            Function::FastExp2 if self.0.needs.exact_builtins => format!("exp2({a})"),
            Function::FastExp2 => format!("frit_exp2({a})"),
            Function::OverOnePlusExp => format!("frit_over_one_plus_exp({list})"),
            Function::Log1p => format!("frit_log1p({a})"),
            Function::PackHalves if self.0.needs.exact_builtins => format!("pack2x16float(vec2({list}))"),
            Function::PackHalves => format!("frit_half({a}) | (frit_half({}) << 16u)", args[1]),
            Function::PackBrainFloats => format!("frit_brain_float({a}) | (frit_brain_float({}) << 16u)", args[1]),
            Function::UnpackHalf => format!("unpack2x16float({a}).x"),
            Function::ShuffleXor => format!("subgroupShuffleXor({list})"),
        }
    }

    // The floats below such a bound have one range of bits, which is far quicker to test than a full comparison.
    fn shortcut(&self, function: Function, terms: &[Term], args: &[String]) -> Option<String> {
        let (Function::Binary(Binary::Lt), &[_, Term::Constant(bound)]) = (function, terms) else { return None };
        let is_quick = bound.dtype() == DType::F32 && (f64::MIN..=0.0).contains(&bound.to_f64());
        is_quick.then(|| format!("frit_is_below({}, {:#x}u)", args[0], bound.bits() | 0x8000_0000))
    }

    fn load(&self, buffer: Option<usize>, index: &str, words: usize) -> String {
        let Some(buffer) = buffer else {
            // Shared memory is an array of words, since threads that write lanes of one vector would race on Metal.
            let word = |at| match shared_word(self.0) {
                "u32" => format!("words[{index} + {at}u]"),
                _ => format!("bitcast<u32>(words[{index} + {at}u])"),
            };
            let list = Vec::from_iter((0..words).map(word)).join(", ");
            return if words == 1 { list } else { format!("vec{words}({list})") };
        };
        let slot = self.0.interface.buffers[buffer];
        let read = |word: String| if is_atomic(slot) { format!("atomicLoad(&{word})") } else { word };
        if slot.bytes >= 4 {
            return read(format!("b{buffer}[{index}]"));
        }
        let (word, shift) = part(buffer, index, slot.bytes);
        format!("{} >> {shift}", read(word))
    }

    fn store(&self, buffer: Option<usize>, index: &str, words: &[String]) -> String {
        let Some(buffer) = buffer else {
            let store = |(at, word)| match shared_word(self.0) {
                "u32" => format!("words[{index} + {at}u] = {word};"),
                unit => format!("words[{index} + {at}u] = bitcast<{unit}>({word});"),
            };
            return words.iter().enumerate().map(store).collect::<Vec<_>>().join(" ");
        };
        let (slot, list) = (self.0.interface.buffers[buffer], words.join(", "));
        match slot.bytes {
            1 | 2 => {
                let ((word, shift), mask) = (part(buffer, index, slot.bytes), (1u32 << (8 * slot.bytes)) - 1);
                format!("atomicAnd(&{word}, ~({mask}u << {shift})); atomicOr(&{word}, {list} << {shift});")
            }
            4 if slot.atomic => format!("atomicStore(&b{buffer}[{index}], {list});"),
            4 => format!("b{buffer}[{index}] = {list};"),
            _ => format!("b{buffer}[{index}] = vec{}({list});", words.len()),
        }
    }

    fn atomic(&self, operation: Atomic, buffer: usize, index: &str, value: &str) -> String {
        format!("atomic{operation:?}(&b{buffer}[{index}], {value})")
    }

    fn barrier(&self) -> &'static str {
        "workgroupBarrier();"
    }

    fn inferred(&self) -> &'static str {
        "let"
    }
}
