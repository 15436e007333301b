//! Regular expressions in RE2's syntax, with leftmost-longest matches, in linear time.
//!
//! A library's search for one match is linear, but a search for all of them is quadratic where each looks far ahead, as
//! `a|a*b` does. So this simulates the reversed Thompson NFA once, from the end of the text to its start, and finds the
//! longest match at every position. See Russ Cox, "Regular Expression Matching Can Be Simple And Fast".

use std::ops::Range;

use frit_ir::{Bytes, Limits, Result, ensure, error};
use regex_automata::nfa::thompson::{NFA, State, WhichCaptures};
use regex_automata::util::primitives::StateID;
use regex_automata::util::syntax;

use super::text::excerpt;

/// The most memory that a compiled expression may take. It also bounds the work for each byte of text.
pub const MAX_REGEX_BYTES: usize = 4 << 20;

/// The most bytes of an expression's text. Parsing takes memory before [`MAX_REGEX_BYTES`] applies.
pub const MAX_PATTERN_BYTES: usize = 1 << 16;

/// How many states are visited between two looks at the clock.
const VISITS_PER_CHECK: usize = 1 << 16;

const NO_MATCH: usize = usize::MAX;

/// A compiled expression.
pub struct Regex(NFA);

impl Regex {
    /// Compiles `pattern`, or says what is wrong with it.
    pub fn new(pattern: &str) -> Result<Self> {
        let refuse = |cause: &str| error!(Invalid, "the regular expression {:?} {cause}", excerpt(pattern));
        if pattern.len() > MAX_PATTERN_BYTES {
            return Err(refuse("is too long"));
        }
        let parsed = syntax::parse_with(&from_re2(pattern), &syntax::Config::new().octal(true)).map_err(|cause| {
            let cause = cause.to_string();
            refuse(&format!("is malformed: {}", cause.rsplit("error: ").next().unwrap_or_default()))
        })?;
        let config =
            NFA::config().reverse(true).which_captures(WhichCaptures::None).nfa_size_limit(Some(MAX_REGEX_BYTES));
        let compiled = NFA::compiler().configure(config).build_from_hir(&parsed);
        compiled.map(Self).map_err(|cause| refuse(&format!("can't be compiled: {cause}")))
    }

    /// Expressions that share the limit on memory.
    pub fn several(patterns: &[String]) -> Result<Vec<Self>> {
        let mut bytes = 0;
        let compile = |pattern: &String| {
            let regex = Self::new(pattern)?;
            bytes += regex.0.memory_usage();
            ensure!(bytes <= MAX_REGEX_BYTES, Invalid, "the regular expressions take over {}", Bytes(MAX_REGEX_BYTES));
            Ok(regex)
        };
        patterns.iter().map(compile).collect()
    }

    /// Memory to search in, for any number of texts.
    pub(crate) fn searcher<'a>(&'a self, limits: &'a Limits) -> Searcher<'a> {
        let visited = vec![0; self.0.states().len()];
        let (ends, threads, pending) = Default::default();
        Searcher { nfa: &self.0, limits, ends, threads, pending, visited, step: 0, visits: 0 }
    }
}

/// The same expression in the syntax of the `regex` crates. In RE2, `\w` and its kin are ASCII, and fewer signs are special.
fn from_re2(pattern: &str) -> String {
    let (mut result, mut rest, mut in_class) = (String::new(), pattern, false);
    while let Some(next) = rest.chars().next() {
        let escaped = rest.strip_prefix('\\').and_then(|after| after.chars().next());
        let through = |end: &str| rest.find(end).map_or(rest.len(), |at| at + end.len());
        let mut length = next.len_utf8() + escaped.map_or(0, char::len_utf8);
        let literal = |sign: char| format!(r"\x{{{:x}}}", u32::from(sign));
        let replacement = match (next, escaped) {
            (_, Some('d')) => Some("[0-9]".into()),
            (_, Some('D')) => Some("[^0-9]".into()),
            (_, Some('w')) => Some("[0-9A-Za-z_]".into()),
            (_, Some('W')) => Some("[^0-9A-Za-z_]".into()),
            (_, Some('s')) => Some(r"[\t\n\f\r ]".into()),
            (_, Some('S')) => Some(r"[^\t\n\f\r ]".into()),
            (_, Some(edge @ ('b' | 'B'))) => Some(format!(r"(?-u:\{edge})")),
            (_, Some(sign @ ('<' | '>'))) => Some(literal(sign)),
            (_, Some('Q')) => {
                length = through(r"\E");
                let quoted = &rest[2..length];
                Some(quoted.strip_suffix(r"\E").unwrap_or(quoted).chars().map(literal).collect())
            }
            (_, Some('p' | 'P' | 'x')) if rest[2..].starts_with('{') => {
                length = through("}");
                None
            }
            ('[', _) if in_class && rest.starts_with("[:") => {
                length = through(":]");
                None
            }
            ('[' | '&' | '~', _) if in_class => Some(literal(next)),
            ('[', _) => {
                // A `]` that comes first is a member.
                length =
                    ["[^]", "[^", "[]"].iter().find(|start| rest.starts_with(**start)).map_or(1, |start| start.len());
                in_class = true;
                None
            }
            (']', _) => {
                in_class = false;
                None
            }
            ('{', _) if !rest[1..].starts_with(|digit: char| digit.is_ascii_digit()) => Some(literal(next)),
            _ => None,
        };
        result.push_str(replacement.as_deref().unwrap_or(&rest[..length]));
        rest = &rest[length..];
    }
    result
}

/// A state, and the end in the text from which it was reached.
type Thread = (StateID, usize);

pub(crate) struct Searcher<'a> {
    nfa: &'a NFA,
    limits: &'a Limits,
    /// For each position in the text, the end of the longest match that starts there.
    ends: Vec<usize>,
    /// Those from the furthest end come first, and so win a state that two reach.
    threads: Vec<Thread>,
    /// The threads to follow at this position, the next one last.
    pending: Vec<Thread>,
    /// For each state, the last `step` that reached it.
    visited: Vec<u64>,
    step: u64,
    visits: usize,
}

impl Searcher<'_> {
    /// Whether all of `text` is a match.
    pub fn is_full_match(&mut self, text: &str) -> Result<bool> {
        self.scan(text).map(|()| self.ends[0] == text.len())
    }

    /// Calls `visit` with the longest match at each position where there is one, unless an earlier call passed over it.
    ///
    /// `visit` says whether it takes the match. If so, the search goes on from its end.
    pub fn for_each_match(&mut self, text: &str, mut visit: impl FnMut(Range<usize>) -> Result<bool>) -> Result<()> {
        self.scan(text)?;
        let mut start = 0;
        while start <= text.len() {
            let end = self.ends[start];
            start = if end != NO_MATCH && visit(start..end)? { end.max(start + 1) } else { start + 1 };
        }
        Ok(())
    }

    fn scan(&mut self, text: &str) -> Result<()> {
        if self.ends.len() <= text.len() {
            self.ends = self.limits.filled(NO_MATCH, text.len() + 1, "matching a regular expression")?;
        }
        self.threads.clear();
        for at in (0..=text.len()).rev() {
            self.pending.clear();
            if text.is_char_boundary(at) {
                self.pending.push((self.nfa.start_anchored(), at));
            }
            self.pending.extend(self.threads.drain(..).rev());
            self.ends[at] = self.advance(text.as_bytes(), at);
            if self.visits >= VISITS_PER_CHECK {
                self.visits = 0;
                self.limits.check_time()?;
            }
        }
        Ok(())
    }

    /// Takes the pending threads over the byte before `at`. Gives the furthest end of those that match at `at`.
    fn advance(&mut self, text: &[u8], at: usize) -> usize {
        let (byte, mut longest) = (at.checked_sub(1).map(|before| text[before]), NO_MATCH);
        self.step += 1;
        while let Some((id, end)) = self.pending.pop() {
            if std::mem::replace(&mut self.visited[id.as_usize()], self.step) == self.step {
                continue;
            }
            self.visits += 1;
            let thread = |next: StateID| (next, end);
            match self.nfa.state(id) {
                State::ByteRange { trans } => {
                    self.threads.extend(byte.filter(|&byte| trans.matches_byte(byte)).map(|_| thread(trans.next)));
                }
                State::Sparse(sparse) => {
                    self.threads.extend(byte.and_then(|byte| sparse.matches_byte(byte)).map(thread))
                }
                State::Dense(dense) => self.threads.extend(byte.and_then(|byte| dense.matches_byte(byte)).map(thread)),
                State::Look { look, next } if self.nfa.look_matcher().matches(look.reversed(), text, at) => {
                    self.pending.push(thread(*next));
                }
                State::Union { alternates } => self.pending.extend(alternates.iter().copied().map(thread)),
                State::BinaryUnion { alt1, alt2 } => self.pending.extend([thread(*alt1), thread(*alt2)]),
                State::Capture { next, .. } => self.pending.push(thread(*next)),
                State::Match { .. } => longest = end,
                State::Look { .. } | State::Fail => {}
            }
        }
        longest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(pattern: &str, text: &str) -> Vec<String> {
        let (regex, limits, mut found) = (Regex::new(pattern).unwrap(), Limits::default(), Vec::new());
        let keep = |span: Range<usize>| {
            found.push(text[span].to_owned());
            Ok(true)
        };
        regex.searcher(&limits).for_each_match(text, keep).unwrap();
        found
    }

    #[test]
    fn matches_are_leftmost_longest_in_the_syntax_of_re2() {
        let cases: [(&str, &str, &[&str]); 10] = [
            ("a|ab|abc", "abcab", &["abc", "ab"]),
            (r"\b\w\w+\b", "a naïve to_do 42", &["na", "ve", "to_do", "42"]),
            (r"\pL+", "a naïve", &["a", "naïve"]),
            (r"(?i)É[^\s\d]", "éa É1", &["éa"]),
            (r"^a|b$", "aabb", &["a", "b"]),
            (r"[][&&]+", "a[]&b", &["[]&"]),
            (r"\Q.*\E{x}\<", "a.*{x}<", &[".*{x}<"]),
            (r"[[:upper:]]{2}", "aBCD", &["BC"]),
            (r"x*", "éx", &["", "x", ""]),
            (r"\B.", "ab c", &["b"]),
        ];
        for (pattern, text, wanted) in cases {
            assert_eq!(matches(pattern, text), wanted, "{pattern}");
        }
    }

    #[test]
    fn the_work_is_linear_in_the_text() {
        for pattern in ["a|a*b", "(a*)*b", "(a|aa)+$"] {
            let (regex, limits, text) = (Regex::new(pattern).unwrap(), Limits::default(), "a".repeat(1000) + "c");
            let mut searcher = regex.searcher(&limits);
            searcher.for_each_match(&text, |_| Ok(true)).unwrap();
            assert!(searcher.visits < 16 * text.len(), "{pattern}: {}", searcher.visits);
        }
    }

    #[test]
    fn a_bad_expression_is_refused_with_its_cause() {
        let refusal = |pattern| Regex::new(pattern).err().unwrap().to_string();
        assert_eq!(refusal("a(b"), r#"the regular expression "a(b" is malformed: unclosed group"#);
        assert!(refusal("((a{1000}){1000}){1000}").contains("exceeded limit"));
    }
}
