//! Which axes of a reshape's input become which axes of its result.

use std::ops::Range;

use frit_ir::Dim;

/// Neighboring axes before a reshape, and those that hold the same elements after it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    pub from: Range<usize>,
    pub to: Range<usize>,
}

/// Cuts a reshape into as many groups as can be proved. An axis of length 1 may be alone, facing no axes.
pub fn regroup(from: &[Dim], to: &[Dim]) -> Vec<Group> {
    // Matching from both ends confines sizes that are equal, but not provably, to the group in the middle.
    let front = leading_groups(from, to);
    let (from_start, to_start) = front.last().map_or((0, 0), |group| (group.from.end, group.to.end));
    let reversed = |dims: &[Dim]| dims.iter().rev().cloned().collect::<Vec<_>>();
    let mirror = |range: Range<usize>, rank: usize| rank - range.end..rank - range.start;
    let back = leading_groups(&reversed(&from[from_start..]), &reversed(&to[to_start..]));
    let back: Vec<_> = back
        .into_iter()
        .rev()
        .map(|group| Group { from: mirror(group.from, from.len()), to: mirror(group.to, to.len()) })
        .collect();
    let (from_end, to_end) = back.first().map_or((from.len(), to.len()), |group| (group.from.start, group.to.start));
    let middle = Group { from: from_start..from_end, to: to_start..to_end };
    let middle = (!middle.from.is_empty() || !middle.to.is_empty()).then_some(middle);
    front.into_iter().chain(middle).chain(back).collect()
}

fn leading_groups(from: &[Dim], to: &[Dim]) -> Vec<Group> {
    let (mut groups, mut i, mut j) = (Vec::new(), 0, 0);
    // An empty tensor can be reshaped to anything, so nothing follows from its sizes.
    if from.iter().chain(to).any(|dim| *dim == 0) {
        return groups;
    }
    while i < from.len() || j < to.len() {
        let (first_from, first_to) = (i, j);
        let is_one = |dims: &[Dim], axis: usize| dims.get(axis).is_some_and(|dim| *dim == 1);
        let (one_from, one_to) = (is_one(from, i), is_one(to, j));
        (i, j) = (i + usize::from(one_from), j + usize::from(one_to));
        let (mut left, mut right) = (Dim::ONE, Dim::ONE);
        while (i, j) == (first_from, first_to) || left != right {
            if i < from.len() && right.div_exact(&left).is_some() {
                (left, i) = (left * &from[i], i + 1);
            } else if j < to.len() {
                (right, j) = (right * &to[j], j + 1);
            } else if i < from.len() {
                (left, i) = (left * &from[i], i + 1);
            } else {
                return groups;
            }
        }
        groups.push(Group { from: first_from..i, to: first_to..j });
    }
    groups
}

/// The shape to give an operand that broadcasts to `from`, so that it broadcasts to `to` in the same way.
///
/// There is none if the operand repeats along only a part of a group.
pub fn reshape_operand(operand: &[Dim], from: &[Dim], to: &[Dim]) -> Option<Vec<Dim>> {
    let mut shape = to.to_vec();
    for group in regroup(from, to) {
        let own = &operand[group.from.clone()];
        if own.iter().all(|dim| *dim == 1) {
            shape[group.to].fill(Dim::ONE);
        } else if own != &from[group.from] {
            return None;
        }
    }
    Some(shape)
}

/// The order that undoes `order`.
pub fn inverse(order: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; order.len()];
    order.iter().enumerate().for_each(|(axis, &source)| inverse[source] = axis);
    inverse
}

/// `items` in the given order.
pub fn permuted<T: Clone>(items: &[T], order: &[usize]) -> Vec<T> {
    order.iter().map(|&axis| items[axis].clone()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_are_as_small_as_can_be_proved() {
        let (b, s) = (Dim::from("b"), Dim::from("s"));
        let spans =
            |from: &[Dim], to: &[Dim]| -> Vec<_> { regroup(from, to).into_iter().map(|g| (g.from, g.to)).collect() };
        let heads = [b.clone(), s.clone(), 12.into(), 64.into()];
        assert_eq!(spans(&[&b * &s, 768.into()], &heads), [(0..1, 0..2), (1..2, 2..4)]);
        assert_eq!(spans(&[1.into(), s.clone()], &[s.clone(), 1.into()]), [(0..1, 0..0), (1..2, 0..1), (2..2, 1..2)]);
        assert_eq!(spans(&[b, 8.into()], &[s, 8.into()]), [(0..1, 0..1), (1..2, 1..2)]);
        assert_eq!(spans(&[2.into(), 3.into()], &[3.into(), 2.into()]), [(0..2, 0..2)]);
    }
}
