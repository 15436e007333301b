//! Reads digits with a small convolutional network: `cargo run -p frit --example digits`.
//!
//! `scripts/generators/digits.py` trained it on other pictures. Redraw these, and see what it makes of them.

use frit::{Device, Model, Profile, Tensor};

const SIDE: usize = 12;

const PICTURES: &str = "
    ............ ............ ............ ............ ............
    ...#####.... .....##..... ...#...##... .....##..... ...######...
    ..##...##... ....###..... ..##...##... ....###..... ...#........
    .......##... ...####..... ..##...##... ......#..... ..##........
    .......##... .....##..... ..#....##... ......#..... ..######....
    ....####.... .....##..... ..#....#.... .....##..... .......##...
    .......##... .....##..... ..########.. .....##..... ........##..
    ........##.. .....##..... .......#.... .....#...... ........##..
    ........##.. .....##..... .......#.... .....#...... ..#....##...
    ..##...##... .....##..... ......##.... .....#...... ..##..###...
    ...#####.... ...######... ......##.... ....###..... ...####.....
    ............ ............ ............ ............ ............
";

/// For each picture, the most likely digit and its probability.
fn read(pictures: &str) -> frit::Result<Vec<(usize, f32)>> {
    let model = Model::from_bytes(include_bytes!("digits.onnx"))?;
    let mut session = model.compile(Device::Cpu, Profile::default())?.session();

    let rows: Vec<_> = pictures.split_whitespace().collect();
    let count = rows.len() / SIDE;
    let cells = (0..count).flat_map(|picture| rows.iter().skip(picture).step_by(count)).flat_map(|row| row.chars());
    let ink = Tensor::new(&[count, 1, SIDE, SIDE], cells.map(|cell| f32::from(cell == '#')).collect())?;

    let outputs = session.run([("pictures", ink)])?;
    let most_likely = |row: &[f32]| row.iter().copied().enumerate().max_by(|a, b| a.1.total_cmp(&b.1));
    Ok(outputs.get("probabilities")?.values::<f32>()?.chunks(10).filter_map(most_likely).collect())
}

fn main() -> frit::Result<()> {
    print!("{}    ", PICTURES.replace('.', " "));
    for (digit, probability) in read(PICTURES)? {
        print!("{:^SIDE$} ", format!("{digit} ({:.0}%)", probability * 100.0));
    }
    println!();
    Ok(())
}

#[test]
fn the_pictures_are_read_correctly() {
    assert!(read(PICTURES).unwrap().into_iter().map(|(digit, _)| digit).eq([3, 1, 4, 1, 5]));
}
