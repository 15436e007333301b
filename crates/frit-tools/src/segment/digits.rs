//! The figures of a score, as strokes, so that they are smooth at any size and need no font.
//!
//! A figure is 1 high and about [`WIDTH`] wide, with y going down.

pub type Point = [f32; 2];

const WIDTH: f32 = 0.6;

/// Between one figure and the next.
const GAP: f32 = 0.24;

/// An elliptical arc between two angles in degrees, where 0 is right and 90 is down.
fn arc(center: Point, radii: Point, from: f32, to: f32) -> Vec<Point> {
    const STEPS: u8 = 16;
    let point = |step: u8| {
        let (sine, cosine) = (from + (to - from) * f32::from(step) / f32::from(STEPS)).to_radians().sin_cos();
        [center[0] + radii[0] * cosine, center[1] + radii[1] * sine]
    };
    (0..=STEPS).map(point).collect()
}

/// The one line that writes a figure. Anything else is a decimal point.
fn line(figure: char) -> Vec<Point> {
    let parts = match figure {
        '0' => [arc([0.3, 0.5], [0.3, 0.5], 0.0, 360.0), vec![]],
        '1' => [vec![[0.1, 0.22], [0.38, 0.0], [0.38, 1.0]], vec![]],
        '2' => [arc([0.3, 0.27], [0.28, 0.27], 190.0, 395.0), vec![[0.0, 1.0], [0.6, 1.0]]],
        '3' => [arc([0.28, 0.23], [0.27, 0.23], 205.0, 450.0), arc([0.29, 0.73], [0.31, 0.27], 270.0, 520.0)],
        '4' => [vec![[0.47, 1.0], [0.47, 0.0], [0.0, 0.72], [0.62, 0.72]], vec![]],
        '5' => [vec![[0.54, 0.0], [0.11, 0.0]], arc([0.28, 0.68], [0.32, 0.32], 225.0, 510.0)],
        '6' => [arc([0.42, 0.62], [0.42, 0.62], 280.0, 180.0), arc([0.3, 0.69], [0.3, 0.31], 180.0, -180.0)],
        '7' => [vec![[0.0, 0.0], [0.6, 0.0], [0.2, 1.0]], vec![]],
        '8' => [arc([0.3, 0.23], [0.26, 0.23], 90.0, 450.0), arc([0.3, 0.73], [0.3, 0.27], 270.0, 630.0)],
        '9' => return line('6').into_iter().map(|[x, y]| [WIDTH - x, 1.0 - y]).collect(),
        _ => [arc([0.03, 0.97], [0.03, 0.03], 0.0, 360.0), vec![]],
    };
    parts.concat()
}

/// A number, written from the origin to the right.
pub struct Lettering {
    strokes: Vec<[Point; 2]>,
    pub width: f32,
}

impl Lettering {
    pub fn new(number: &str) -> Self {
        let (mut strokes, mut left) = (Vec::new(), 0.0);
        for figure in number.chars() {
            let points: Vec<_> = line(figure).into_iter().map(|[x, y]| [left + x, y]).collect();
            strokes.extend(points.windows(2).map(|ends| [ends[0], ends[1]]));
            left += GAP + if figure.is_ascii_digit() { WIDTH } else { 0.06 };
        }
        Self { strokes, width: left - GAP }
    }

    /// How far a point is from the nearest stroke.
    pub fn distance(&self, [x, y]: Point) -> f32 {
        let squared = |&[from, to]: &[Point; 2]| {
            let ([dx, dy], [px, py]) = ([to[0] - from[0], to[1] - from[1]], [x - from[0], y - from[1]]);
            let along = ((px * dx + py * dy) / (dx * dx + dy * dy).max(f32::MIN_POSITIVE)).clamp(0.0, 1.0);
            (px - along * dx).powi(2) + (py - along * dy).powi(2)
        };
        self.strokes.iter().map(squared).fold(f32::INFINITY, f32::min).sqrt()
    }
}
