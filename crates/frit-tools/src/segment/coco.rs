//! The text form of COCO's run-length encoding, which pycocotools reads.

/// From the fourth run on, a run is given as its difference from the one two before it. A number is written in signed
/// groups of five bits, lowest first. A sixth bit says that more follow, and the character is that plus 48.
pub fn counts(runs: impl Iterator<Item = usize>) -> String {
    let runs: Vec<_> = runs.map(|run| run as i64).collect();
    let mut text = String::new();
    for (index, &run) in runs.iter().enumerate() {
        let mut rest = if index > 2 { run - runs[index - 2] } else { run };
        while !(-16..16).contains(&rest) {
            text.push(char::from(b'0' + 32 + (rest & 31) as u8));
            rest >>= 5;
        }
        text.push(char::from(b'0' + (rest & 31) as u8));
    }
    text
}

#[cfg(test)]
mod tests {
    /// The texts are those of `pycocotools.mask.frPyObjects`.
    #[test]
    fn long_runs_and_negative_differences_are_spelled_as_in_pycocotools() {
        assert_eq!(super::counts([0, 15, 16].into_iter()), "0?`0");
        assert_eq!(super::counts([5, 1000, 70_000, 3, 69_984, 3, 69_967].into_iter()), "5Xo0`[T2kPO@0_O");
    }
}
