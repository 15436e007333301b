use frit::{DType, Data, Device, ErrorKind, Graph, Outputs, Profile, Tensor, TensorView};

use crate::{assert_close, encoder, ids, on_cpu};

#[test]
fn one_program_serves_every_size_with_or_without_fusion() {
    let graph = encoder();
    let mut reference = graph.compile(Device::Reference, Profile::default()).unwrap().session();
    let mut steps = Vec::new();
    for fusion in [true, false] {
        let mut session = graph.compile(Device::Cpu, Profile::default().with_fusion(fusion)).unwrap().session();
        for (batch, tokens) in [(1, 1), (3, 17), (0, 4), (2, 0), (1, 70), (3, 17)] {
            let inputs = [("ids", ids(batch, tokens))];
            assert_close(&session.run(&inputs).unwrap()["hidden"], &reference.run(&inputs).unwrap()["hidden"]);
        }
        let explanation = session.explain([("ids", ids(3, 17))], 1).unwrap();
        assert_eq!(explanation.fallbacks().count(), 0);
        assert!(explanation.steps.iter().all(|step| step.seconds.is_some()));
        steps.push(explanation.steps.len());
    }
    assert!(steps[0] < steps[1], "{steps:?}");
}

#[test]
fn sessions_on_several_threads_give_the_same_bits() {
    let (graph, inputs) = (encoder(), [("ids", ids(4, 90))]);
    let run = |threads| graph.compile(Device::Cpu, Profile::default().with_threads(threads)).unwrap();
    let expected = run(1).session().run(&inputs).unwrap();
    for program in [run(2), run(5)] {
        std::thread::scope(|scope| {
            for mut session in (0..4).map(|_| program.session()) {
                let (inputs, expected) = (&inputs, &expected);
                scope.spawn(move || {
                    (0..5).for_each(|_| assert_eq!(session.run(inputs).unwrap()["hidden"], expected["hidden"]))
                });
            }
        });
    }
}

#[test]
fn a_tensor_taken_from_reused_outputs_is_left_alone() {
    let (mut session, mut outputs) = (on_cpu(&encoder()).session(), Outputs::default());
    session.run_into([("ids", ids(2, 3))], &mut outputs).unwrap();
    let (kept, copy) = (outputs["hidden"].clone(), outputs["hidden"].view().to_tensor().unwrap());
    session.run_into([("ids", ids(3, 2))], &mut outputs).unwrap();
    assert_eq!(kept, copy);
}

#[test]
fn an_unaligned_input_is_read() {
    let (mut session, ids) = (on_cpu(&encoder()).session(), ids(2, 3));
    let shifted = [&[0], ids.bytes()].concat();
    let view = TensorView::from_bytes(DType::I64, ids.shape(), &shifted[1..]).unwrap();
    assert_eq!(session.run([("ids", view)]).unwrap()["hidden"], session.run([("ids", &ids)]).unwrap()["hidden"]);
}

#[test]
fn a_session_gives_back_what_a_large_run_took() {
    let mut session = on_cpu(&encoder()).session();
    let before = session.run([("ids", ids(1, 4))]).unwrap();
    let small = session.memory_bytes();
    session.run([("ids", ids(200, 50))]).unwrap();
    assert!(session.memory_bytes() > small + (1 << 20));
    session.release_memory();
    assert_eq!(session.run([("ids", ids(1, 4))]).unwrap()["hidden"], before["hidden"]);
    assert_eq!(session.memory_bytes(), small);
}

/// Appends the rows of a table that `ids` choose to `past [2, rows, 1]`, and sums them all.
fn cache() -> frit::Result<Graph> {
    let mut g = Graph::new();
    let (past, ids) = (
        g.input("past", DType::F32, [2.into(), "rows".into(), 1.into()])?,
        g.input("ids", DType::I64, ["new".into()])?,
    );
    let table = g.constant(Tensor::new(&[2, 3, 1], vec![1f32, 2.0, 3.0, 10.0, 20.0, 30.0])?)?;
    let present = g.gather(table, ids, 1).and_then(|rows| g.concat(&[past, rows], 1))?;
    g.reduce(present, &[1], frit::Reduce::Sum).and_then(|sums| g.output("sums", sums))?;
    g.output("present", present).map(|()| g)
}

#[test]
fn state_is_fed_back_and_survives_a_failed_run() {
    for device in [Device::Cpu, Device::Reference] {
        let mut session = cache().unwrap().compile(device, Profile::default()).unwrap().session();
        let (empty, mut outputs) = (Tensor::zeros(DType::F32, &[2, 0, 1]).unwrap(), Outputs::default());
        let step = |ids: &[i64]| [("ids", Tensor::new(&[ids.len()], ids.to_vec()).unwrap())];
        session.feed_back("present", "past", empty.clone()).unwrap();
        session.run_into(step(&[0, 2]), &mut outputs).unwrap();
        let early = session.state("past").unwrap();
        assert_eq!(session.run_into(step(&[9]), &mut outputs).unwrap_err().kind(), ErrorKind::Input);
        (0..100).for_each(|_| session.run_into(step(&[1]), &mut outputs).unwrap());
        assert_eq!(*outputs["sums"].values::<f32>().unwrap(), [204.0, 2040.0]);
        assert_eq!(outputs.iter().nth(1), Some(("present", &Data::Absent)));
        assert_eq!(*early.values::<f32>().unwrap(), [1.0, 3.0, 10.0, 30.0]);
        assert_eq!(session.state("past").unwrap().values::<f32>().unwrap()[101..104], [2.0, 10.0, 30.0]);

        let error = session.run([("past", empty.clone()), step(&[0])[0].clone()]).unwrap_err();
        assert_eq!(error.to_string(), "input \"past\" is given although the session keeps it as state");
        session.feed_back("present", "past", early).unwrap();
        assert_eq!(*session.run(step(&[0])).unwrap()["sums"].values::<f32>().unwrap(), [5.0, 50.0]);
    }
}

#[test]
fn a_pool_lends_sessions_to_threads_and_keeps_nothing_of_theirs() {
    let pool = frit::SessionPool::new(on_cpu(&cache().unwrap()));
    let request = |id: i64| {
        pool.with_session(|session| {
            assert!(session.state("past").is_err());
            session.feed_back("present", "past", Tensor::zeros(DType::F32, &[2, 0, 1])?)?;
            let outputs = session.run([("ids", Tensor::new(&[1], vec![id])?)])?;
            session.set_timeout(Some(std::time::Duration::ZERO));
            Ok(outputs["sums"].values::<f32>()?[0])
        })
    };
    std::thread::scope(|scope| {
        for id in 0..3 {
            scope.spawn(move || (0..20).for_each(|_| assert_eq!(request(id), Ok(id as f32 + 1.0))));
        }
    });
}
