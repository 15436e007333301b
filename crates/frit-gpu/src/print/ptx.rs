//! The inline PTX for NVIDIA's own instructions.

use std::ops::Range;

use frit_ir::DType;

use crate::lang::{Instruction, STEP_BYTES};

/// The text of an instruction whose operands `%0`, `%1` and so on are `written` outputs, and then `read` inputs.
pub fn text(instruction: Instruction, written: usize, read: usize) -> String {
    match instruction {
        Instruction::Multiply(dtype) => {
            let (depth, name) = factor(dtype);
            let operands = [0..4, 4..8, 8..10, 10..14].map(list).join(", ");
            format!("mma.sync.aligned.m16n8k{depth}.row.col.f32.{name}.{name}.f32 {operands};")
        }
        Instruction::LoadBlocks { is_transposed } => {
            let transposed = if is_transposed { ".trans" } else { "" };
            format!("ldmatrix.sync.aligned.m8n8.x{written}{transposed}.shared.b16 {}, [%{written}];", list(0..written))
        }
        Instruction::RoundToTf32 => "{.reg .f32 x; mov.b32 x, %1; cvt.rna.tf32.f32 %0, x;}".to_owned(),
        Instruction::Any => {
            "{.reg .pred any; setp.ne.u32 any, %1, 0; vote.sync.any.pred any, any, -1; selp.u32 %0, 1, 0, any;}"
                .to_owned()
        }
        Instruction::Copy => "cp.async.cg.shared.global [%0], [%1], 16, %2;".to_owned(),
        Instruction::CommitCopies => "cp.async.commit_group;".to_owned(),
        Instruction::AwaitCopies(pending) => format!("cp.async.wait_group {pending};"),
        Instruction::AwaitLaunches => "griddepcontrol.wait;".to_owned(),
        Instruction::Prefetch => "prefetch.global.L2 [%0];".to_owned(),
        Instruction::PublishShared => "fence.proxy.async.shared::cta;".to_owned(),
        Instruction::BeginMma => "wgmma.fence.sync.aligned;".to_owned(),
        Instruction::WideMultiply { dtype, is_transposed } => {
            let ((depth, name), is_shared, right) = (factor(dtype), read == 2, written + read - 1);
            let left = if is_shared { format!("%{written}") } else { list(written..right) };
            // Only 16-bit factors in shared memory say whether they are transposed.
            let transposed = match (dtype, is_shared) {
                (DType::F32, _) => String::new(),
                (_, true) => format!(", 0, {}", u8::from(is_transposed)),
                (_, false) => format!(", {}", u8::from(is_transposed)),
            };
            format!(
                "{{.reg .pred adds; setp.eq.u32 adds, 0, 0; wgmma.mma_async.sync.aligned.m64n{}k{depth}.f32.{name}.{name} \
                 {}, {left}, %{right}, adds, 1, 1{transposed};}}",
                2 * written,
                list(0..written)
            )
        }
        Instruction::CommitMma => "wgmma.commit_group.sync.aligned;".to_owned(),
        Instruction::AwaitMma(pending) => format!("wgmma.wait_group.sync.aligned {pending};"),
    }
}

/// The depth of one multiplication, and the type's name.
fn factor(dtype: DType) -> (usize, &'static str) {
    let name = match dtype {
        DType::F16 => "f16",
        DType::BF16 => "bf16",
        _ => "tf32",
    };
    (STEP_BYTES / dtype.size(), name)
}

fn list(operands: Range<usize>) -> String {
    format!("{{{}}}", operands.map(|operand| format!("%{operand}")).collect::<Vec<_>>().join(", "))
}
