//! Turns the bytes of tokens into text that can be shown at once.

pub(super) struct TextStream {
    /// It holds back a character that is not whole yet.
    decoder: encoding_rs::Decoder,
    /// What may be the start of a stop text.
    held: String,
    stops: Vec<String>,
    drops_space: bool,
}

impl TextStream {
    /// With `drops_space`, one space at the very start is left out.
    pub fn new(stops: Vec<String>, drops_space: bool) -> Self {
        Self { decoder: encoding_rs::UTF_8.new_decoder_without_bom_handling(), held: String::new(), stops, drops_space }
    }

    /// The text that is now certain, and whether a stop text follows it.
    pub fn push(&mut self, mut bytes: &[u8], is_last: bool) -> (String, bool) {
        if !bytes.is_empty() && std::mem::take(&mut self.drops_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        self.held.reserve(self.decoder.max_utf8_buffer_length(bytes.len()).unwrap_or_default());
        _ = self.decoder.decode_to_string(bytes, &mut self.held, is_last);
        if let Some(end) = self.stops.iter().filter_map(|stop| self.held.find(stop)).min() {
            return (self.held[..end].into(), true);
        }
        let may_stop = |&at: &usize| !is_last && self.stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let certain = self.held.char_indices().map(|(at, _)| at).find(may_stop).unwrap_or(self.held.len());
        (self.held.drain(..certain).collect(), false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pieces(stops: &[&str], tokens: &[&[u8]]) -> Vec<String> {
        let mut stream = TextStream::new(stops.iter().map(|&stop| stop.into()).collect(), true);
        let shown = |(at, bytes): (usize, &&[u8])| match stream.push(bytes, at + 1 == tokens.len()) {
            (text, true) => text + "|",
            (text, false) => text,
        };
        tokens.iter().enumerate().map(shown).collect()
    }

    #[test]
    fn a_character_waits_until_it_is_whole() {
        assert_eq!(pieces(&[], &[b"", b" a\xf0\x9f", b"\x99", b"\x82 b", b"\xe2"]), ["", "a", "", "🙂 b", "\u{fffd}"]);
    }

    #[test]
    fn the_start_of_a_stop_text_waits() {
        assert_eq!(pieces(&["aab", "zz"], &[b"xa", b"a", b"a", b"bzz"]), ["x", "", "a", "|"]);
        assert_eq!(pieces(&["ab"], &[b"xa", b"ca"]), ["x", "aca"]);
    }
}
