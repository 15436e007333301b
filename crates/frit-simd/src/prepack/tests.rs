use super::*;

/// One packed value, read back without the tile.
fn value(packed: &PackedMatrix, batch: usize, row: usize, column: usize) -> f32 {
    let panel = packed.panel(batch, column / packed.width).skip(row);
    let at = panel.start.addr() - packed.buffer.as_ptr().addr() + column % packed.width * panel.storage.size();
    match panel.storage {
        Storage::F32 => packed.buffer.as_slice::<f32>()[at / 4],
        Storage::Bf16 => packed.buffer.as_slice::<bf16>()[at / 2].to_f32(),
        Storage::F16 => packed.buffer.as_slice::<f16>()[at / 2].to_f32(),
    }
}

/// The values in `storage`, after one byte that misaligns them.
fn encode(values: &[f32], storage: Storage) -> Vec<u8> {
    let mut bytes = vec![0];
    for &value in values {
        match storage {
            Storage::F32 => bytes.extend(value.to_ne_bytes()),
            Storage::Bf16 => bytes.extend(bf16::from_f32(value).to_ne_bytes()),
            Storage::F16 => bytes.extend(f16::from_f32(value).to_ne_bytes()),
        }
    }
    bytes
}

fn check(packed: &PackedMatrix, values: &[f32], offset: usize, layout: &Layout) {
    let positions = offsets(layout.shape.iter().copied().zip(layout.strides.iter().copied())).unwrap();
    assert_eq!(packed.batches() * packed.depth() * packed.columns(), positions.len());
    for (cell, position) in positions.into_iter().enumerate() {
        let (row, column) = (cell / packed.columns(), cell % packed.columns());
        let found = value(packed, row / packed.depth(), row % packed.depth(), column);
        let expected = values[(offset as isize + position) as usize];
        assert_eq!(found, expected, "{} {layout:?}: row {row}, column {column}", packed.isa());
    }
}

#[test]
fn any_view_in_any_storage_is_packed() {
    let values: Vec<f32> = (0..12_000).map(|i| (i * 37 % 251) as f32).collect();
    let views: [(&[usize], &[isize], usize, usize); 11] = [
        (&[37, 131], &[131, 1], 0, 0),
        (&[37, 131], &[1, 37], 0, 0),
        (&[530, 17], &[1, 530], 0, 0),
        (&[19, 70], &[-200, 2], 0, 4000),
        (&[3, 2, 5, 33], &[400, 0, 40, 1], 2, 3),
        (&[3, 3, 11, 67], &[3, 1, 9, 99], 0, 0),
        (&[2, 3, 3, 5, 20], &[900, 3, 1, 9, 45], 1, 0),
        (&[3, 7, 20], &[20, 100, 1], 0, 0),
        (&[9], &[1], 0, 0),
        (&[0, 5], &[5, 1], 0, 0),
        (&[4, 0], &[0, 1], 0, 0),
    ];
    for storage in [Storage::F32, Storage::Bf16, Storage::F16] {
        let bytes = encode(&values, storage);
        for (isa, (shape, strides, batch_axes, offset)) in
            Isa::for_tests().into_iter().flat_map(|isa| views.map(|view| (isa, view)))
        {
            let layout = &Layout { shape: shape.to_vec(), strides: strides.to_vec() };
            let source = MatrixSource { bytes: &bytes[1..], storage, offset, layout, batch_axes };
            check(&PackedMatrix::new(isa, &source, ThreadPool::shared(2)).unwrap(), &values, offset, layout);
        }
    }
}

#[test]
fn sixteen_bits_are_used_only_when_every_value_fits() {
    let (depth, columns) = (260, 270);
    for (odd_one, expected) in [
        (1e30f32.to_bits() & !0xffff, Storage::Bf16),
        (1025f32.to_bits(), Storage::F16),
        (0.1f32.to_bits(), Storage::F32),
    ] {
        let mut values: Vec<f32> = (0..depth * columns).map(|i| (i * 37 % 251) as f32).collect();
        values[200 * columns + 7] = f32::from_bits(odd_one);
        let bytes = encode(&values, Storage::F32);
        for strides in [vec![columns as isize, 1], vec![1, depth as isize]] {
            let layout = &Layout { shape: vec![depth, columns], strides };
            let source = MatrixSource { bytes: &bytes[1..], storage: Storage::F32, offset: 0, layout, batch_axes: 0 };
            for isa in Isa::for_tests() {
                let packed = PackedMatrix::compact(isa, &source, ThreadPool::shared(2)).unwrap();
                assert_eq!(packed.storage(), if isa.widens_panels() { expected } else { Storage::F32 });
                check(&packed, &values, 0, layout);
            }
        }
    }
}

#[test]
fn subnormal_weights_become_zeros() {
    let kinds = [1e-40, f32::MIN_POSITIVE, -1e-45, f32::INFINITY, -0.5];
    let values: Vec<_> = kinds.into_iter().cycle().take(7 * 37).collect();
    let flushed: Vec<_> = values.iter().map(|&value| if value.is_subnormal() { 0.0 } else { value }).collect();
    let layouts = [Layout::dense(&[7, 37]), Layout { shape: vec![37, 7], strides: vec![1, 37] }];
    for (isa, layout) in Isa::for_tests().into_iter().flat_map(|isa| layouts.iter().map(move |layout| (isa, layout))) {
        let source = MatrixSource {
            bytes: bytemuck::cast_slice(&values),
            storage: Storage::F32,
            offset: 0,
            layout,
            batch_axes: 0,
        };
        check(&PackedMatrix::new(isa, &source, ThreadPool::shared(1)).unwrap(), &flushed, 0, layout);
    }
}

#[test]
#[should_panic(expected = "reaches outside")]
fn a_view_beyond_its_bytes_is_refused() {
    let layout = &Layout::dense(&[2, 3]);
    let source = MatrixSource { bytes: &[0; 23], storage: Storage::F32, offset: 0, layout, batch_axes: 0 };
    let _ = PackedMatrix::new(Isa::best(), &source, ThreadPool::shared(1));
}
