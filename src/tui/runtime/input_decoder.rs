//! Splits the bytes from a terminal into keys, mouse reports and pastes, however a slow link has cut them up.
//!
//! Only what was typed may act as a key. So the rest of an escape sequence is still recognised when it comes long after
//! its ESC, and a terminal's replies to queries are dropped. The `terminput` crate gives each whole sequence its meaning.

use std::{mem, time::Duration};

use crossterm::event::Event;

const ESC: u8 = 0x1b;
const BELL: u8 = 0x07;
const CTRL_C: u8 = 0x03;
const DELETE: u8 = 0x7f;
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
    /// A byte that may begin a sequence has come late, after its ESC was passed on. `pending` is that ESC and the byte.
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
        // A control sequence: an arrow or another special key, a mouse report, a paste or a reply.
        b'[' => second.is_ascii_digit() || b"ABCDFHIMOZ<=>?".contains(&second),
        // An arrow, Home, End, Enter or F1 to F4, in the form that some terminals use.
        b'O' => b"ABCDFHMPQRS".contains(&second),
        // A reply about a colour or the title of the window.
        b']' => second.is_ascii_digit() || b"lL".contains(&second),
        // Any other reply that runs to a terminator.
        _ => second.is_ascii_digit() || b"!$+>G".contains(&second),
    }
}

/// Whether this byte, after an ESC, may begin a longer sequence.
fn is_introducer(byte: u8) -> bool {
    b"[O]P_^X".contains(&byte)
}

/// Whether the `bytes` of one read go on with a sequence that was given up. One byte alone may have been typed.
fn continues_abandoned(abandoned: &[u8], bytes: &[u8]) -> bool {
    let &[first, second, ..] = bytes else { return false };
    match *abandoned {
        [ESC] => is_introducer(first) && continues_sequence(first, second),
        [ESC, introducer] => continues_sequence(introducer, first),
        [ESC, ..] => true,
        _ => false,
    }
}

/// Whether these bytes are not the beginning of a longer character of UTF-8.
fn is_whole_character(bytes: &[u8]) -> bool {
    match std::str::from_utf8(bytes) {
        Ok(_) => true,
        // An error has no length if the bytes only end too soon. Invalid bytes count as whole.
        Err(error) => error.error_len().is_some(),
    }
}

/// Whether a whole sequence is a terminal's reply to a query. No key begins or ends as a reply does.
fn is_reply(sequence: &[u8]) -> bool {
    let begins_as_reply = matches!(sequence, [ESC, b'[', b'?' | b'>' | b'=', ..]);
    let ends_as_reply = matches!(sequence, [ESC, b'[', .., b'R' | b'n' | b't' | b'c' | b'y']);
    begins_as_reply || ends_as_reply
}

impl InputDecoder {
    /// Takes the bytes of one read, and returns the events that they complete.
    pub fn feed(&mut self, bytes: &[u8]) -> Vec<Event> {
        if !bytes.is_empty() {
            // Only the very next read can take up a sequence that was given up.
            let abandoned = mem::take(&mut self.abandoned);
            if continues_abandoned(&abandoned, bytes) {
                self.pending = abandoned;
            }
        }

        for &byte in bytes {
            self.take_byte(byte);
        }
        mem::take(&mut self.events)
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
        let state = mem::take(&mut self.state);
        let pending = mem::take(&mut self.pending);
        if matches!(state, State::Keys | State::Late) {
            self.abandoned.clone_from(&pending);
        }

        match (state, &pending[..]) {
            (State::Keys, [ESC]) => {
                self.emit(&[ESC]);
                self.state = State::AfterEscape;
            }
            (State::Late, &[ESC, key]) => self.emit(&[key]),
            (State::Paste, [.., CTRL_C]) => self.emit(&[CTRL_C]),
            // Whatever comes next may still be the paste, so it stays text until it ends or Ctrl-C is pressed.
            (State::Paste, _) => {
                self.state = State::Paste;
                self.pending = pending;
            }
            _ => {}
        }
        mem::take(&mut self.events)
    }

    /// Changes to a state, with no bytes pending.
    fn begin(&mut self, state: State) {
        self.state = state;
        self.pending = Vec::new();
    }

    fn take_byte(&mut self, byte: u8) {
        match self.state {
            State::Paste => self.take_pasted(byte),
            State::Reply => self.take_reply(byte),
            State::AfterEscape if is_introducer(byte) => {
                self.state = State::Late;
                self.pending = vec![ESC, byte];
            }
            State::Keys | State::AfterEscape | State::Late => self.take_typed(byte),
        }
    }

    /// Takes a byte outside a paste or a reply. It first settles the pending bytes that this one cannot follow.
    fn take_typed(&mut self, byte: u8) {
        let was_late = self.state == State::Late;
        self.state = State::Keys;

        match self.pending[..] {
            // The Linux console begins a function key with two brackets, but then they come together.
            [ESC, b'['] if byte == b'[' && !was_late => {}
            // The two bytes were a key after the Escape key, or a key with Alt.
            [ESC, key] if !continues_sequence(key, byte) => {
                self.pending.clear();
                if was_late {
                    self.emit(&[key]);
                } else {
                    self.emit(&[ESC, key]);
                }
            }
            // From here on, the byte does continue a sequence. These two begin a key, and any other begins a reply.
            [ESC, b'[' | b'O'] => {}
            [ESC, _] => {
                self.begin(State::Reply);
                return;
            }
            // The Escape key was pressed just before another key.
            [ESC] if byte.is_ascii_control() && byte != DELETE => {
                self.pending.clear();
                self.emit(&[ESC]);
            }
            // No sequence has a control character in it, so the one that was begun is lost.
            [_, _, ..] if byte.is_ascii_control() => self.pending.clear(),
            _ => {}
        }

        self.pending.push(byte);
        if self.pending == PASTE_START {
            self.begin(State::Paste);
        } else if self.is_complete() {
            let sequence = mem::take(&mut self.pending);
            self.emit(&sequence);
        } else if self.pending.len() > MAX_SEQUENCE_BYTES {
            // It is too long for a key. It is cut to `ESC [ ?`, which begins a reply, so it is dropped when it ends.
            self.pending.truncate(2);
            self.pending.push(b'?');
        }
    }

    /// Whether `pending` is a whole key or sequence.
    fn is_complete(&self) -> bool {
        match &self.pending[..] {
            // Two brackets begin a function key of the Linux console, which has one more byte.
            [ESC] | [ESC, b'[', b'['] => false,
            [ESC, second] if is_introducer(*second) => false,
            // An old terminal reports the mouse in three bytes after this.
            [ESC, b'[', b'M', rest @ ..] => rest.len() == 3,
            // A control sequence ends at its first byte from `@` to `~`.
            [ESC, b'[', .., last] => (b'@'..=b'~').contains(last),
            // Anything else is one character, with an ESC before it if Alt was held.
            [ESC, rest @ ..] | rest => is_whole_character(rest),
        }
    }

    /// Drops a byte of a reply. A reply ends with a bell, with ESC and a backslash, or when Ctrl-C is pressed.
    fn take_reply(&mut self, byte: u8) {
        let follows_escape = self.pending == [ESC];
        let is_end = byte == BELL || byte == CTRL_C || follows_escape;
        if !is_end {
            self.pending = vec![byte];
            return;
        }

        self.begin(State::Keys);
        if byte == CTRL_C {
            self.take_byte(byte);
        } else if follows_escape && byte != b'\\' {
            // An ESC that is not followed by a backslash has begun something new.
            self.take_byte(ESC);
            self.take_byte(byte);
        }
    }

    fn take_pasted(&mut self, byte: u8) {
        self.pending.push(byte);
        if let Some(text) = self.pending.strip_suffix(PASTE_END) {
            self.events.push(Event::Paste(String::from_utf8_lossy(text).into()));
            self.begin(State::Keys);
        } else if self.pending.len() > MAX_PASTE_BYTES + PASTE_END.len() {
            // The text past the limit is dropped, but the newest bytes are kept, because they may begin `PASTE_END`.
            self.pending.remove(MAX_PASTE_BYTES);
        }
    }

    /// Passes on a whole sequence if it is a key or a report of the mouse.
    fn emit(&mut self, sequence: &[u8]) {
        if is_reply(sequence) {
            return;
        }
        let Ok(Some(parsed)) = terminput::Event::parse_from(sequence) else { return };
        let Ok(event) = terminput_crossterm::to_crossterm(parsed) else { return };
        if matches!(event, Event::Key(_) | Event::Mouse(_)) {
            self.events.push(event);
        }
    }
}

#[cfg(test)]
mod tests {
    use crossterm::event::KeyModifiers;

    use super::*;

    /// Feeds the pieces with `gap` between them, and names the events that come of it in the end.
    fn decode(pieces: &[&[u8]], gap: Duration) -> String {
        let mut decoder = InputDecoder::default();
        let mut events = Vec::new();
        for (index, piece) in pieces.iter().enumerate() {
            events.extend(decoder.feed(piece));

            let is_last = index + 1 == pieces.len();
            let mut silence = if is_last { 2 * SEQUENCE_WAIT } else { gap };
            while let Some(patience) = decoder.patience()
                && patience <= silence
            {
                events.extend(decoder.time_out());
                silence -= patience;
            }
        }

        let names: Vec<_> = events.into_iter().map(event_name).collect();
        names.join(" ")
    }

    fn event_name(event: Event) -> String {
        match event {
            Event::Key(key) if key.modifiers.contains(KeyModifiers::CONTROL) => format!("^{}", key.code),
            Event::Key(key) => key.code.to_string(),
            Event::Paste(text) => format!("paste({text})"),
            _ => "mouse".into(),
        }
    }

    /// The bytes cut in two at each place, and cut into single bytes.
    fn ways_to_cut(bytes: &[u8]) -> Vec<Vec<&[u8]>> {
        let mut ways = Vec::new();
        for cut in 0..bytes.len() {
            ways.push(vec![&bytes[..cut], &bytes[cut..]]);
        }
        ways.push(bytes.chunks(1).collect());
        ways
    }

    #[test]
    fn a_sequence_means_the_same_wherever_it_is_cut() {
        let cases = [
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
        ];
        for (bytes, expected) in cases {
            for gap in [Duration::from_millis(20), Duration::from_millis(400)] {
                for pieces in ways_to_cut(bytes) {
                    let mut found = decode(&pieces, gap);
                    // An ESC that stays alone for long has been the Escape key, which does no harm.
                    if gap > ESCAPE_WAIT {
                        found = found.replace("Esc ", "");
                    }
                    assert_eq!(found, expected, "{pieces:?}");
                }
            }
        }
    }

    #[test]
    fn a_paste_stays_text_however_long_its_start_is_interrupted() {
        let paste = b"\x1b[200~dw t\x1b[201~";
        for cut in 1..7 {
            for seconds in [2, 60] {
                let found = decode(&[&paste[..cut], &paste[cut..]], Duration::from_secs(seconds));
                assert_eq!(found.replace("Esc ", ""), "paste(dw t)", "{cut} {seconds}");
            }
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
