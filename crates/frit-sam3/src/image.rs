//! Pictures, and how they become the model's input.

use std::fmt;

use frit::{Result, Tensor};

use crate::bad_input;
use crate::resample::{Kind, resize};

/// The most pixels in a picture, so that a position in a mask fits 32 bits.
const MAX_PIXELS: usize = 1 << 30;

/// A width and a height that masks can have.
pub(crate) fn checked_size(width: usize, height: usize) -> Result<[usize; 2]> {
    match (1..=MAX_PIXELS).contains(&width.saturating_mul(height)) {
        true => Ok([width, height]),
        false => Err(bad_input(format!("a picture must have from 1 to 2^30 pixels, not {width} by {height}"))),
    }
}

/// A picture as red, green and blue bytes, row by row from the top.
#[derive(Clone, Copy)]
pub struct Image<'a> {
    rgb: &'a [u8],
    pub(crate) size: [usize; 2],
}

impl<'a> Image<'a> {
    /// Borrows the bytes.
    ///
    /// # Errors
    /// When the picture is empty or has over 2^30 pixels, or there are not three bytes for each pixel.
    pub fn new(rgb: &'a [u8], width: usize, height: usize) -> Result<Self> {
        let size = checked_size(width, height)?;
        if rgb.len() != 3 * width * height {
            return Err(bad_input(format!("{} bytes are not an RGB picture of {width} by {height} pixels", rgb.len())));
        }
        Ok(Self { rgb, size })
    }

    /// Stretched to a square, rounded to bytes, and scaled to -1..1, as `[1, 3, side, side]`.
    pub(crate) fn pixel_values(self, side: usize) -> Result<Tensor> {
        let mut pixels = Vec::new();
        resize(self.rgb.as_chunks::<3>().0, self.size, [side; 2], Kind::Picture, |line| pixels.extend_from_slice(line));
        let planes = (0..3).flat_map(|channel| pixels[channel..].iter().step_by(3));
        Tensor::new(&[1, 3, side, side], planes.map(|level| level / 127.5 - 1.0).collect())
    }
}

impl fmt::Debug for Image<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Image").field("width", &self.size[0]).field("height", &self.size[1]).finish_non_exhaustive()
    }
}
