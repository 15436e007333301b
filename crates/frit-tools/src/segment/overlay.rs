//! Draws instances over their picture.

use std::ops::Range;

use frit_sam3::Instance;
use image::{Rgb, RgbImage};

use super::digits::Lettering;

/// Neighbors in the list differ most, and black writing shows on all.
const COLOURS: [[u8; 3]; 10] = [
    [255, 92, 92],
    [64, 190, 255],
    [255, 214, 48],
    [72, 224, 120],
    [214, 128, 255],
    [255, 152, 48],
    [48, 232, 216],
    [255, 128, 196],
    [184, 232, 56],
    [140, 150, 255],
];

/// How much of a mask's color covers the picture.
const TINT: f32 = 0.45;

/// Columns, and rows.
type Area = [Range<u32>; 2];

/// `instances` are the best first, and the better of two lies on top.
pub fn draw(picture: &mut RgbImage, instances: &[Instance]) {
    // Lines and figures grow with the picture, so that they look the same when it is shown whole.
    let extent = (picture.width() as f32 * picture.height() as f32).sqrt();
    let (line, figures) = ((extent / 320.0).round().max(1.0) as u32, (extent / 64.0).max(8.0));
    draw_masks(picture, instances, line.div_ceil(2));
    let areas: Vec<_> = instances.iter().map(|instance| area(picture, instance.bounds)).collect();
    for (index, [columns, rows]) in areas.iter().enumerate().rev() {
        let edges = |range: &Range<u32>| {
            [range.start..range.end.min(range.start + line), range.end.saturating_sub(line).max(range.start)..range.end]
        };
        let sides = edges(columns).map(|edge| [edge, rows.clone()]).into_iter();
        for side in sides.chain(edges(rows).map(|edge| [columns.clone(), edge])) {
            fill(picture, side, |_, _| color(index));
        }
    }
    for (index, (instance, [columns, rows])) in instances.iter().zip(&areas).enumerate().rev() {
        draw_score(picture, instance.score, [columns.start, rows.start], figures, color(index));
    }
}

fn color(index: usize) -> [u8; 3] {
    COLOURS[index % COLOURS.len()]
}

fn mixed(under: [u8; 3], over: [u8; 3], share: f32) -> [u8; 3] {
    std::array::from_fn(|at| (f32::from(under[at]) * (1.0 - share) + f32::from(over[at]) * share + 0.5) as u8)
}

/// The part of a box that is in the picture.
fn area(picture: &RgbImage, bounds: [f32; 4]) -> Area {
    let edge = |edge: usize| (bounds[edge].round() as u32).min([picture.width(), picture.height()][edge % 2]);
    [edge(0)..edge(2), edge(1)..edge(3)]
}

/// Colors those pixels of an area that are in the picture.
fn fill(picture: &mut RgbImage, [columns, rows]: Area, color: impl Fn(u32, u32) -> [u8; 3]) {
    for y in rows.start..rows.end.min(picture.height()) {
        (columns.start..columns.end.min(picture.width())).for_each(|x| picture[(x, y)] = Rgb(color(x, y)));
    }
}

/// Tints each pixel for the best instance that has it, and outlines what shows of each mask.
fn draw_masks(picture: &mut RgbImage, instances: &[Instance], outline: u32) {
    const NOBODY: u16 = u16::MAX;
    let (width, height) = picture.dimensions();
    // Column by column, as runs go.
    let mut owners = vec![NOBODY; width as usize * height as usize];
    for (index, instance) in (0..NOBODY).zip(instances).rev() {
        let mut start = 0;
        for (number, run) in instance.mask.runs().enumerate() {
            if number % 2 == 1 {
                owners[start..start + run].fill(index);
            }
            start += run;
        }
    }
    let owner = |x: u32, y: u32| owners[x.min(width - 1) as usize * height as usize + y.min(height - 1) as usize];
    for (x, y, pixel) in picture.enumerate_pixels_mut().filter(|&(x, y, _)| owner(x, y) != NOBODY) {
        let around =
            [(x.saturating_sub(outline), y), (x + outline, y), (x, y.saturating_sub(outline)), (x, y + outline)];
        let own = owner(x, y);
        let is_inside = around.into_iter().all(|(x, y)| owner(x, y) == own);
        pixel.0 = mixed(pixel.0, color(own.into()), if is_inside { TINT } else { 1.0 });
    }
}

/// Writes a score on a tab that stands on a box's top left corner, or hangs from it where there is no room above.
fn draw_score(picture: &mut RgbImage, score: f32, corner: [u32; 2], figures: f32, color: [u8; 3]) {
    const MARGIN: f32 = 0.35;
    const HALF_STROKE: f32 = 0.075;
    let lettering = Lettering::new(&format!("{score:.2}"));
    let [width, height] = [lettering.width, 1.0].map(|length| ((length + 2.0 * MARGIN) * figures).round() as u32);
    let left = corner[0].min(picture.width().saturating_sub(width));
    let top = corner[1].checked_sub(height).unwrap_or(corner[1]);
    fill(picture, [left..left + width, top..top + height], |x, y| {
        let point = [x - left, y - top].map(|offset| (offset as f32 + 0.5) / figures - MARGIN);
        let ink = (HALF_STROKE - lettering.distance(point)) * figures + 0.5;
        mixed(color, [0; 3], ink.clamp(0.0, 1.0))
    });
}
