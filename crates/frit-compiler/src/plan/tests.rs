use frit_ir::{DType, Dim, Expr, Op, Symbol, TensorType};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::{Step, View};

/// Steps that each write a buffer of a random size, and read up to three of the `reach` before it.
fn random_program(rng: &mut SmallRng, steps: usize, reach: usize) -> Program {
    let mut program = Program { segments: std::iter::once(0..steps).collect(), ..Program::default() };
    let mut views: Vec<View> = Vec::new();
    for position in 0..steps {
        let ty = TensorType::new(DType::F32, [Dim::from("n") * rng.random_range(0..40)]);
        program.buffers.push(Buffer { dtype: ty.dtype, count: ty.count(), home: Home::Arena, segment: 0 });
        let earlier = position.saturating_sub(reach)..position;
        let inputs = (0..position.min(3)).map(|_| views[rng.random_range(earlier.clone())].clone()).collect();
        views.push(View::dense(BufferId(position), &ty));
        program.steps.push(Step::new(Op::Map(Expr::identity(ty.dtype)), inputs, vec![views[position].clone()]));
    }
    program
}

fn sizes(n: i64) -> Sizes {
    let mut sizes = Sizes::default();
    sizes.set(&Symbol::Input("n".into()), n);
    sizes
}

#[test]
fn random_plans_pass_the_checker_and_reuse_memory() {
    let mut rng = SmallRng::seed_from_u64(7);
    for (steps, reach) in [(1, 1), (50, 3), (200, 20), (2000, 1500)] {
        let program = random_program(&mut rng, steps, reach);
        let planner = MemoryPlanner::new(&program);
        for sizes in [0, 1, 37].map(sizes) {
            let plan = planner.plan(&program, 0, &sizes).unwrap();
            planner.check(&program, 0, &plan, &sizes).unwrap();
            let live = planner.live_bytes(&program, &sizes).unwrap();
            assert!(live <= plan.bytes && plan.bytes <= 2 * live, "{} for {live}", plan.bytes);
        }
    }
}

#[test]
fn the_checker_finds_an_overlap() {
    let (program, sizes) = (random_program(&mut SmallRng::seed_from_u64(7), 50, 3), sizes(37));
    let planner = MemoryPlanner::new(&program);
    let mut plan = planner.plan(&program, 0, &sizes).unwrap();
    plan.offsets.iter_mut().for_each(|(_, offset)| *offset = 0);
    assert!(planner.check(&program, 0, &plan, &sizes).unwrap_err().to_string().contains("which is alive"));
}
