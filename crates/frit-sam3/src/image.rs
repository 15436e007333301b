//! Pictures, and how they become the model's input.

use frit::{Result, Tensor};

use crate::bad_input;
use crate::resample::resize;

/// A picture as red, green and blue bytes, row by row from the top.
#[derive(Clone, Copy, Debug)]
pub struct Image<'a> {
    rgb: &'a [u8],
    size: [usize; 2],
}

impl<'a> Image<'a> {
    /// Borrows the bytes.
    ///
    /// # Errors
    /// When the picture is empty, or there are not three bytes for each pixel.
    pub fn new(rgb: &'a [u8], width: usize, height: usize) -> Result<Self> {
        if rgb.is_empty() || width.checked_mul(height).and_then(|pixels| pixels.checked_mul(3)) != Some(rgb.len()) {
            return Err(bad_input(format!("{} bytes are not an RGB picture of {width} by {height} pixels", rgb.len())));
        }
        Ok(Self { rgb, size: [width, height] })
    }

    /// Stretched to a square, rounded to bytes, and scaled to -1..1, as `[1, 3, side, side]`.
    pub(crate) fn pixel_values(self, side: usize) -> Result<Tensor> {
        let pixels = resize(self.rgb, 3, self.size, [side; 2], true);
        let planes = (0..3).flat_map(|channel| pixels[channel..].iter().step_by(3));
        Tensor::new(&[1, 3, side, side], planes.map(|level| level.round() / 127.5 - 1.0).collect())
    }
}
