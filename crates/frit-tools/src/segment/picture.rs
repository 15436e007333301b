//! Picture files.

use std::io::{Cursor, Write};
use std::path::{Path, PathBuf};

use frit_formats::tensors::write_whole;
use frit_ir::{Context, Error, Result, bail, ensure, error};
use image::codecs::jpeg::JpegEncoder;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Rgb, RgbImage};

const FORMATS: [ImageFormat; 3] = [ImageFormat::Jpeg, ImageFormat::Png, ImageFormat::WebP];

/// More than any camera's, and a bound on what a small file can unpack to.
const MAX_PIXELS: u64 = 1 << 28;

const JPEG_QUALITY: u8 = 92;

/// Reads a picture as it is shown: upright, and on white where it is transparent. Its contents tell its format.
pub fn read(path: &Path) -> Result<RgbImage> {
    let picture = std::fs::read(path).map_err(Error::from).and_then(|bytes| decode(&bytes));
    picture.context(|| format!("cannot read the picture {}", path.display()))
}

fn decode(bytes: &[u8]) -> Result<RgbImage> {
    let Some(format) = image::guess_format(bytes).ok().filter(|format| FORMATS.contains(format)) else {
        bail!(Invalid, "it is not a JPEG, PNG or WebP file")
    };
    let damaged = |cause: ImageError| error!(Invalid, "{}", cause.to_string().trim_end());
    let mut decoder = ImageReader::with_format(Cursor::new(bytes), format).into_decoder().map_err(damaged)?;
    let (width, height) = decoder.dimensions();
    let fits = u64::from(width) * u64::from(height) <= MAX_PIXELS;
    ensure!(fits, Invalid, "it is {width} by {height}, which is over 2^28 pixels");
    // The decoder would make up the missing part in gray.
    ensure!(format != ImageFormat::Jpeg || is_whole_jpeg(bytes), Invalid, "the JPEG file is cut short");
    let orientation = decoder.orientation().map_err(damaged)?;
    let mut picture = DynamicImage::from_decoder(decoder).map_err(damaged)?;
    picture.apply_orientation(orientation);
    if !picture.has_alpha() {
        return Ok(picture.into_rgb8());
    }
    let layer = picture.into_rgba8();
    Ok(RgbImage::from_fn(layer.width(), layer.height(), |x, y| {
        let [color @ .., alpha] = layer[(x, y)].0.map(u32::from);
        Rgb(color.map(|level| ((level * alpha + 255 * (255 - alpha) + 127) / 255) as u8))
    }))
}

/// Whether the file has its end marker. Segments are skipped whole, as one may hold a thumbnail with an end of its own.
fn is_whole_jpeg(mut bytes: &[u8]) -> bool {
    loop {
        bytes = match *bytes {
            [] => return false,
            [0xff, 0xd9, ..] => return true,
            [0xff, 0xc0..=0xcf | 0xda..=0xfe, high, low, ..] => {
                bytes.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default()
            }
            _ => &bytes[1..],
        };
    }
}

/// Where a picture is to be written.
#[derive(Clone, Debug)]
pub struct PictureFile {
    path: PathBuf,
    format: ImageFormat,
}

impl PictureFile {
    /// The name's extension chooses the format.
    pub fn of(path: &Path) -> Result<Self> {
        let format = ImageFormat::from_path(path).ok().filter(|format| FORMATS.contains(format));
        let format =
            format.ok_or_else(|| error!(Invalid, "a picture's name must end in .png, .jpg, .jpeg or .webp"))?;
        Ok(Self { path: path.to_owned(), format })
    }

    /// Fails now, rather than after the model has run, if there is no folder to write into.
    pub fn check(&self) -> Result<()> {
        let folder = self.path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        ensure!(folder.is_dir(), Io, "cannot write {}: there is no folder {}", self.path.display(), folder.display());
        Ok(())
    }

    /// The same if its format can't hold a picture of this size.
    pub fn check_size(&self, (width, height): (u32, u32)) -> Result<()> {
        let most = match self.format {
            ImageFormat::WebP => 1 << 14,
            ImageFormat::Jpeg => u16::MAX.into(),
            _ => u32::MAX,
        };
        let (path, side) = (self.path.display(), width.max(height));
        ensure!(side <= most, Unsupported, "cannot write {path}: its format takes {most} pixels a side, not {side}");
        Ok(())
    }

    pub(super) fn write(&self, picture: &RgbImage) -> Result<()> {
        write_whole(&self.path, |file| {
            let mut bytes = Vec::new();
            let encoded = match self.format {
                ImageFormat::Jpeg => {
                    picture.write_with_encoder(JpegEncoder::new_with_quality(&mut bytes, JPEG_QUALITY))
                }
                format => picture.write_to(&mut Cursor::new(&mut bytes), format),
            };
            encoded.map_err(|cause| error!(Unsupported, "{cause}"))?;
            Ok(file.write_all(&bytes)?)
        })
    }
}

#[cfg(test)]
mod tests {
    use image::{ImageBuffer, LumaA};

    use super::*;

    fn encoded(picture: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
        let mut bytes = Vec::new();
        picture.into().write_to(Cursor::new(&mut bytes), format).unwrap();
        bytes
    }

    #[test]
    fn deep_gray_with_alpha_is_laid_on_white() {
        let levels: Vec<u16> = vec![0x4040, 0xffff, 0, 0, 0, 0x8080];
        let picture = ImageBuffer::<LumaA<u16>, _>::from_raw(3, 1, levels).unwrap();
        assert_eq!(*decode(&encoded(picture, ImageFormat::Png)).unwrap(), [[64; 3], [255; 3], [127; 3]].concat());
    }

    #[test]
    fn a_file_that_is_cut_short_is_refused_wherever_it_ends() {
        let picture = RgbImage::from_fn(19, 11, |x, y| Rgb([(x * 13) as u8, (y * 23) as u8, (x * y) as u8]));
        for format in FORMATS {
            let bytes = encoded(picture.clone(), format);
            assert_eq!(decode(&bytes).unwrap().dimensions(), (19, 11));
            // After its pixels, a PNG file has checksums and an end marker.
            assert!((0..bytes.len() - 24).all(|length| decode(&bytes[..length]).is_err()), "{format:?}");
        }
    }
}
