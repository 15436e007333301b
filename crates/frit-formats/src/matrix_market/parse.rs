//! The text of a Matrix Market file: a banner, a line of sizes, then the entries, with comments anywhere.

use frit_ir::{Context, Result, bail, ensure, error};

use super::{Entry, Matrix, Number};
use crate::file;

const BANNER: &str = "matrixmarket";
const EXAMPLE: &str = "%%MatrixMarket matrix coordinate real general";
/// The most characters of a word that a message repeats.
const SHOWN: usize = 40;

#[derive(Clone, Copy, PartialEq)]
enum Field {
    Real,
    Integer,
    Pattern,
}

#[derive(Clone, Copy, PartialEq)]
enum Symmetry {
    General,
    Symmetric,
    Skew,
}

#[derive(Clone, Copy)]
struct Header {
    is_array: bool,
    field: Field,
    symmetry: Symmetry,
}

/// What follows the banner's first word, in lower case, if `line` is a banner.
fn after_banner(line: &str) -> Option<String> {
    line.trim_start()
        .strip_prefix('%')?
        .trim_start_matches(['%', ' '])
        .to_ascii_lowercase()
        .strip_prefix(BANNER)
        .map(Into::into)
}

pub(super) fn has_banner(bytes: &[u8]) -> bool {
    after_banner(&file::text(&bytes[..bytes.len().min(128)])).is_some()
}

fn shown(word: &str) -> String {
    format!("{:?}", word.chars().take(SHOWN).collect::<String>())
}

impl Header {
    fn parse(words: &str) -> Result<Self> {
        let words: Vec<_> = words.split_whitespace().collect();
        let &[object, format, field, ref symmetry @ ..] = &words[..] else {
            bail!(Invalid, "the banner is incomplete: it must be like \"{EXAMPLE}\"")
        };
        ensure!(object == "matrix", Unsupported, "the file holds a {}, not a matrix", shown(object));
        ensure!(
            matches!(format, "coordinate" | "array"),
            Invalid,
            "the format is {}, not coordinate or array",
            shown(format)
        );
        let field = match field {
            "real" | "double" => Field::Real,
            "integer" | "unsigned-integer" => Field::Integer,
            "pattern" if format == "array" => bail!(Invalid, "an array can't be a pattern"),
            "pattern" => Field::Pattern,
            "complex" => bail!(Unsupported, "complex matrices are not supported"),
            _ => bail!(Invalid, "the field is {}, not real, integer or pattern", shown(field)),
        };
        let symmetry = match symmetry {
            ["general"] => Symmetry::General,
            // A real matrix is its own conjugate.
            ["symmetric" | "hermitian"] => Symmetry::Symmetric,
            ["skew-symmetric" | "skew"] => Symmetry::Skew,
            _ => bail!(
                Invalid,
                "the symmetry is {}, not general, symmetric or skew-symmetric",
                shown(&symmetry.join(" "))
            ),
        };
        Ok(Self { is_array: format == "array", field, symmetry })
    }

    fn value(self, word: &str) -> Result<Number> {
        match self.field {
            Field::Real => real(word).map(Number::Real),
            _ => integer(word).map(Number::Integer),
        }
    }

    /// The first row that an array lists in `column`.
    fn first_row(self, column: usize) -> usize {
        match self.symmetry {
            Symmetry::General => 0,
            Symmetry::Symmetric => column,
            Symmetry::Skew => column + 1,
        }
    }
}

fn real(word: &str) -> Result<f64> {
    // Fortran writes the exponent of a double after a D.
    let parsed = word.parse().or_else(|_| word.replace(['d', 'D'], "e").parse());
    let hint = if word.contains(',') { ": separate numbers by spaces, and write decimals with a point" } else { "" };
    parsed.map_err(|_| error!(Invalid, "{} is not a number{hint}", shown(word)))
}

/// An integer, which some programs write as a float.
fn integer(word: &str) -> Result<i128> {
    word.parse().or_else(|_| {
        let value = real(word)?;
        ensure!(value.fract() == 0.0 && value.abs() <= 2f64.powi(53), Invalid, "{} is not an integer", shown(word));
        Ok(value as i128)
    })
}

fn size(word: &str) -> Result<usize> {
    let size = i64::try_from(integer(word)?).ok().and_then(|size| usize::try_from(size).ok());
    size.ok_or_else(|| error!(Invalid, "{} can't be a size", shown(word)))
}

fn index(word: &str, length: usize, role: &str) -> Result<usize> {
    let index = integer(word)?;
    ensure!(
        (1..=length as i128).contains(&index),
        Invalid,
        "{role} {index} is out of range: {role}s count from 1 to {length}"
    );
    Ok(index as usize - 1)
}

/// The part of a file after its sizes.
struct Body {
    header: Header,
    matrix: Matrix,
    declared: u128,
    read: u128,
    /// The row and the column of an array's next element.
    next: (usize, usize),
}

impl Body {
    fn new(header: Header, sizes: &[&str]) -> Result<Self> {
        let wanted = if header.is_array { "rows and columns" } else { "rows, columns and entries" };
        let sizes: Vec<_> = sizes.iter().map(|word| size(word)).collect::<Result<_>>()?;
        ensure!(
            sizes.len() == if header.is_array { 2 } else { 3 },
            Invalid,
            "this line must give the numbers of {wanted}"
        );
        let (rows, columns) = (sizes[0] as u128, sizes[1] as u128);
        let is_general = header.symmetry == Symmetry::General;
        ensure!(is_general || rows == columns, Invalid, "a matrix of {rows} by {columns} can't have a symmetry");
        let declared = match header.symmetry {
            _ if !header.is_array => sizes[2] as u128,
            Symmetry::General => rows * columns,
            Symmetry::Symmetric => rows * (rows + 1) / 2,
            Symmetry::Skew => rows * rows.saturating_sub(1) / 2,
        };
        let matrix = Matrix { shape: [sizes[0], sizes[1]], entries: Vec::new() };
        Ok(Self { header, matrix, declared, read: 0, next: (header.first_row(0), 0) })
    }

    fn count_one(&mut self) -> Result<()> {
        self.read += 1;
        ensure!(
            self.read <= self.declared,
            Invalid,
            "there are more entries than the {} that the sizes declare",
            self.declared
        );
        Ok(())
    }

    /// Arrays run down each column.
    fn element(&mut self, word: &str) -> Result<()> {
        self.count_one()?;
        let ((row, column), value) = (self.next, self.header.value(word)?);
        self.matrix.entries.extend((value.to_f64() != 0.0).then_some(Entry { row, column, value }));
        self.next = if row + 1 < self.matrix.shape[0] {
            (row + 1, column)
        } else {
            (self.header.first_row(column + 1), column + 1)
        };
        Ok(())
    }

    fn coordinates(&mut self, words: &[&str]) -> Result<()> {
        self.count_one()?;
        let value = match (self.header.field, words) {
            (Field::Pattern, [_, _]) => Number::Integer(1),
            (Field::Pattern, _) => {
                bail!(Invalid, "a pattern's entry is a row and a column, but this has {} parts", words.len())
            }
            (_, [_, _, value]) => self.header.value(value)?,
            _ => bail!(Invalid, "an entry is a row, a column and a value, but this has {} parts", words.len()),
        };
        let [rows, columns] = self.matrix.shape;
        let (row, column) = (index(words[0], rows, "row")?, index(words[1], columns, "column")?);
        let is_skew = self.header.symmetry == Symmetry::Skew;
        ensure!(
            !is_skew || row != column || value.to_f64() == 0.0,
            Invalid,
            "a skew-symmetric matrix has zeros on its diagonal"
        );
        self.matrix.entries.push(Entry { row, column, value });
        Ok(())
    }

    fn finish(self) -> Result<Matrix> {
        let Self { header, mut matrix, declared, read, .. } = self;
        ensure!(read == declared, Invalid, "the file ends after {read} of its {declared} entries");
        for at in (0..matrix.entries.len()).filter(|_| header.symmetry != Symmetry::General) {
            let Entry { row, column, value } = matrix.entries[at];
            let value = if header.symmetry == Symmetry::Skew { value.negated() } else { value };
            matrix.entries.extend((row != column).then_some(Entry { row: column, column: row, value }));
        }
        Ok(matrix)
    }
}

pub(super) fn matrix(bytes: &[u8]) -> Result<Matrix> {
    ensure!(!bytes.starts_with(&[0x1f, 0x8b]), Invalid, "the file is compressed: unpack it with gunzip or tar first");
    let text = file::text(bytes);
    let (mut header, mut body, mut words) = (None, None::<Body>, Vec::new());
    let lines = text.split('\n').flat_map(|line| line.trim_end_matches('\r').split('\r'));
    for (number, line) in lines.enumerate() {
        words.clear();
        words.extend(line.split(['%', '#']).next().unwrap_or_default().split_whitespace());
        let outcome = match (header, &mut body) {
            (None, _) if words.is_empty() => {
                after_banner(line).map(|rest| Header::parse(&rest)).transpose().map(|found| header = found)
            }
            (None, _) => {
                bail!(Invalid, "this is not a Matrix Market file: it must start with a line like \"{EXAMPLE}\"")
            }
            _ if words.is_empty() => Ok(()),
            (Some(header), None) => Body::new(header, &words).map(|started| body = Some(started)),
            (Some(header), Some(body)) if header.is_array => words.iter().try_for_each(|word| body.element(word)),
            (_, Some(body)) => body.coordinates(&words),
        };
        outcome.context(|| format!("line {}", number + 1))?;
    }
    ensure!(header.is_some(), Invalid, "the file has no banner like \"{EXAMPLE}\"");
    body.ok_or_else(|| error!(Invalid, "the file ends before the line that gives its sizes"))?.finish()
}
