//! Splits the bytes from a terminal into keys, mouse reports and pastes, however a slow link has cut them up.
//!
//! Only what was typed may act as a key. So the rest of an escape sequence is still recognised when it comes long after
//! its ESC, and a terminal's replies to queries are dropped. The `terminput` crate gives each whole sequence its meaning.

use std::time::Duration;

use crossterm::event::Event;

const ESC: u8 = 0x1b;
const BELL: u8 = 0x07;
const CTRL_C: u8 = 0x03;
const PASTE_START: &[u8] = b"\x1b[200~";
const PASTE_END: &[u8] = b"\x1b[201~";
const MAX_PASTE_BYTES: usize = 1 << 20;
const MAX_SEQUENCE_BYTES: usize = 256;

/// How long an ESC waits for more before it counts as the Escape key.
const ESCAPE_WAIT: Duration = Duration::from_millis(100);
/// How long a byte that follows the Escape key waits to show whether it continues a sequence after all.
const LATE_WAIT: Duration = Duration::from_secs(1);
/// How long a sequence, a reply or a paste may be interrupted before it is given up.
const SEQUENCE_WAIT: Duration = Duration::from_secs(5);
/// A Ctrl-C inside a paste was typed if nothing follows it for this long.
const CTRL_C_WAIT: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Keys,
    /// An ESC has been passed on as the Escape key, and may yet turn out to have begun a sequence.
    AfterEscape,
    /// `pending` is an ESC that has been passed on, and the one byte after it.
    Late,
    /// In a reply that runs to a terminator, such as a colour or the terminal's name.
    Reply,
    Paste,
}

/// The state between two reads of the terminal.
#[derive(Default)]
pub struct InputDecoder {
    state: State,
    /// The bytes of the key, sequence or paste that is not complete yet.
    pending: Vec<u8>,
    /// The start of a sequence that was given up. Several bytes at once, which nobody types, may still complete it.
    abandoned: Vec<u8>,
    events: Vec<Event>,
}

/// Whether `second`, after ESC and `first`, shows that these begin a sequence and are not Alt or Escape with a key.
fn continues_sequence(first: u8, second: u8) -> bool {
    match first {
        b'[' => second.is_ascii_digit() || b"ABCDFHIMOZ<=>?".contains(&second),
        b'O' => b"ABCDFHMPQRS".contains(&second),
        b']' => second.is_ascii_digit() || b"lL".contains(&second),
        _ => second.is_ascii_digit() || b"!$+>G".contains(&second),
    }
}

fn is_introducer(byte: u8) -> bool {
    b"[O]P_^X".contains(&byte)
}

impl InputDecoder {
    /// Takes the bytes of one read, and returns the events that they complete.
    pub fn feed(&mut self, bytes: &[u8]) -> Vec<Event> {
        let abandoned = if bytes.is_empty() { Vec::new() } else { std::mem::take(&mut self.abandoned) };
        let is_continued = match (&abandoned[..], bytes) {
            ([ESC], &[first, second, ..]) => is_introducer(first) && continues_sequence(first, second),
            (&[ESC, first], &[second, _, ..]) => continues_sequence(first, second),
            ([ESC, _, _, ..], [_, _, ..]) => true,
            _ => false,
        };
        if is_continued {
            self.pending = abandoned;
        }
        bytes.iter().for_each(|&byte| self.take(byte));
        std::mem::take(&mut self.events)
    }

    /// How long to wait for more bytes before calling [`Self::time_out`], or `None` if nothing is waiting.
    pub fn patience(&self) -> Option<Duration> {
        match (self.state, &self.pending[..]) {
            (State::Keys, []) => None,
            (State::Keys, [ESC]) => Some(ESCAPE_WAIT),
            (State::Keys, [ESC, _]) | (State::Late, _) => Some(LATE_WAIT),
            (State::Paste, [.., CTRL_C]) => Some(CTRL_C_WAIT),
            _ => Some(SEQUENCE_WAIT),
        }
    }

    /// Decides about the waiting bytes, since no more have come, and returns the events that this gives.
    pub fn time_out(&mut self) -> Vec<Event> {
        match self.state {
            State::Keys | State::Late => self.abandoned.clone_from(&self.pending),
            State::AfterEscape | State::Reply | State::Paste => {}
        }
        match (std::mem::take(&mut self.state), &std::mem::take(&mut self.pending)[..]) {
            (State::Keys, [ESC]) => {
                self.emit(&[ESC]);
                self.state = State::AfterEscape;
            }
            (State::Late, &[ESC, key]) => self.emit(&[key]),
            (State::Paste, [.., CTRL_C]) => self.emit(&[CTRL_C]),
            // Whatever comes next may still be the paste, so it stays text until it ends or Ctrl-C is pressed.
            (State::Paste, text) => (self.state, self.pending) = (State::Paste, text.into()),
            _ => {}
        }
        std::mem::take(&mut self.events)
    }

    fn take(&mut self, byte: u8) {
        match self.state {
            State::Paste => return self.take_pasted(byte),
            State::Reply => return self.take_reply(byte),
            State::AfterEscape if is_introducer(byte) => {
                return (self.state, self.pending) = (State::Late, vec![ESC, byte]);
            }
            _ => {}
        }
        let was_late = std::mem::take(&mut self.state) == State::Late;
        match self.pending[..] {
            // The Linux console begins a function key with two brackets, but then they come together.
            [ESC, b'['] if byte == b'[' && !was_late => {}
            [ESC, first] if !continues_sequence(first, byte) => {
                self.pending.clear();
                // The two bytes were a key after the Escape key, or a key with Alt.
                self.emit(&[ESC, first][usize::from(was_late)..]);
            }
            [ESC, b'[' | b'O'] => {}
            [ESC, _] => return (self.state, self.pending) = (State::Reply, Vec::new()),
            // The Escape key was pressed just before another key.
            [ESC] if byte.is_ascii_control() && byte != 0x7f => {
                self.pending.clear();
                self.emit(&[ESC]);
            }
            // No sequence has a control character in it, so the one that was begun is lost.
            [_, ..] if byte.is_ascii_control() && self.pending.len() > 1 => self.pending.clear(),
            _ => {}
        }
        self.pending.push(byte);
        if self.pending == PASTE_START {
            (self.state, self.pending) = (State::Paste, Vec::new());
        } else if self.is_complete() {
            let sequence = std::mem::take(&mut self.pending);
            self.emit(&sequence);
        } else if self.pending.len() > MAX_SEQUENCE_BYTES {
            // It is too long for a key, so only its end is still of interest.
            self.pending.splice(2.., [b'?']);
        }
    }

    /// Whether `pending` is a whole key or sequence.
    fn is_complete(&self) -> bool {
        let is_whole_character =
            |bytes| std::str::from_utf8(bytes).map_or_else(|error| error.error_len().is_some(), |_| true);
        match &self.pending[..] {
            [ESC] | [ESC, b'[', b'['] => false,
            [ESC, second] if is_introducer(*second) => false,
            // An old terminal reports the mouse in three bytes after this.
            [ESC, b'[', b'M', rest @ ..] => rest.len() == 3,
            [ESC, b'[', .., last] => (0x40..=0x7e).contains(last),
            [ESC, rest @ ..] | rest => is_whole_character(rest),
        }
    }

    fn take_reply(&mut self, byte: u8) {
        let was_escape = std::mem::replace(&mut self.pending, vec![byte]) == [ESC];
        if byte == BELL || byte == CTRL_C || was_escape {
            (self.state, self.pending) = Default::default();
        }
        // An ESC that is not followed by a backslash has begun something new.
        match byte {
            CTRL_C => self.take(byte),
            _ if was_escape && byte != b'\\' => [ESC, byte].into_iter().for_each(|byte| self.take(byte)),
            _ => {}
        }
    }

    fn take_pasted(&mut self, byte: u8) {
        self.pending.push(byte);
        if let Some(text) = self.pending.strip_suffix(PASTE_END) {
            self.events.push(Event::Paste(String::from_utf8_lossy(text).into()));
            (self.state, self.pending) = Default::default();
        } else if self.pending.len() > MAX_PASTE_BYTES + PASTE_END.len() {
            self.pending.remove(MAX_PASTE_BYTES);
        }
    }

    /// Passes on a whole sequence if it is a key or a report of the mouse.
    fn emit(&mut self, sequence: &[u8]) {
        // A reply has one of these marks after its bracket, or ends in one of these letters. No key does.
        let is_reply =
            matches!(sequence, [ESC, b'[', b'?' | b'>' | b'=', ..] | [ESC, b'[', .., b'R' | b'n' | b't' | b'c' | b'y']);
        let parsed = terminput::Event::parse_from(sequence).ok().flatten().filter(|_| !is_reply);
        let event = parsed.and_then(|event| terminput_crossterm::to_crossterm(event).ok());
        self.events.extend(event.filter(|event| matches!(event, Event::Key(_) | Event::Mouse(_))));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Feeds the pieces with `gap` between them, and names the events that come of it in the end.
    fn decode(pieces: &[&[u8]], gap: Duration) -> String {
        let (mut decoder, mut events) = (InputDecoder::default(), Vec::new());
        for (index, piece) in pieces.iter().enumerate() {
            events.extend(decoder.feed(piece));
            let mut left = if index + 1 == pieces.len() { 2 * SEQUENCE_WAIT } else { gap };
            while let Some(rest) = decoder.patience().and_then(|patience| left.checked_sub(patience)) {
                events.extend(decoder.time_out());
                left = rest;
            }
        }
        let name = |event| match event {
            Event::Key(key) if key.modifiers.contains(crossterm::event::KeyModifiers::CONTROL) => {
                format!("^{}", key.code)
            }
            Event::Key(key) => key.code.to_string(),
            Event::Paste(text) => format!("paste({text})"),
            _ => "mouse".into(),
        };
        events.into_iter().map(name).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_sequence_means_the_same_wherever_it_is_cut() {
        for (bytes, expected) in [
            (&b"\x1b[Aq"[..], "Up q"),
            (b"\x1bOAq", "Up q"),
            (b"\x1b[1;2Cq", "Right q"),
            (b"\x1b[200~dw t\x1b[201~q", "paste(dw t) q"),
            (b"\x1b[<0;10;5Mq", "mouse q"),
            (b"\x1b]11;rgb:dddd/aaaa/eeee\x1b\\q", "q"),
            (b"\x1b]10;rgb:dd/aa/ee\x07q", "q"),
            (b"\x1bP>|tmux 3.4\x1b\\q", "q"),
            (b"\x1b[?62;22c\x1b[12;40Rq", "q"),
            ("é東q".as_bytes(), "é 東 q"),
        ] {
            for gap in [20, 400].map(Duration::from_millis) {
                let in_two = (0..bytes.len()).map(|cut| vec![&bytes[..cut], &bytes[cut..]]);
                for pieces in in_two.chain([bytes.chunks(1).collect()]) {
                    // An ESC that stays alone for long has been the Escape key, which does no harm.
                    let found = decode(&pieces, gap);
                    assert_eq!(
                        if gap > ESCAPE_WAIT { found.replace("Esc ", "") } else { found },
                        expected,
                        "{pieces:?}"
                    );
                }
            }
        }
    }

    #[test]
    fn a_paste_stays_text_however_long_its_start_is_interrupted() {
        let paste = b"\x1b[200~dw t\x1b[201~";
        for (cut, seconds) in (1..7).flat_map(|cut| [(cut, 2), (cut, 60)]) {
            let found = decode(&[&paste[..cut], &paste[cut..]], Duration::from_secs(seconds));
            assert_eq!(found.replace("Esc ", ""), "paste(dw t)", "{cut} {seconds}");
        }
    }

    #[test]
    fn keys_after_the_escape_key_are_keys() {
        let gap = Duration::from_millis(400);
        assert_eq!(decode(&[b"\x1b", b"q"], gap), "Esc q");
        assert_eq!(decode(&[b"\x1b", b"]"], gap), "Esc ]");
        assert_eq!(decode(&[b"\x1b", b"[", b"[", b"q"], gap), "Esc [ [ q");
        assert_eq!(decode(&[b"\x1b\x1b[A\x1b\r"], gap), "Esc Up Esc Enter");
    }

    #[test]
    fn ctrl_c_ends_a_paste_or_a_reply_that_never_ends() {
        for start in [&b"\x1b[200~dw t"[..], b"\x1b]11;rgb", b"\x1b[1;"] {
            assert_eq!(decode(&[start, b"\x03"], Duration::from_secs(1)), "^c");
        }
        assert_eq!(decode(&[b"\x1b[200~a\x03b", b"dw\x1b[201~"], Duration::from_secs(60)), "paste(a\x03bdw)");
    }
}
