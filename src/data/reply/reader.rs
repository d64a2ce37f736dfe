//! [`ReplyReader`], which takes a reply's text as it arrives and sorts it into its parts.
//!
//! Text is added to a part once it is sure to be no marker, and is never taken back, so the parts can be streamed. They
//! do not depend on how the text was divided. Tool calls are read at the end, when it is known whether they are whole.
//!
//! A *thought* is a pair of markers around reasoning. A *header* stands before a part and says what it is, as
//! `<|channel|>final<|message|>` does. A *bare* call has no marker, and so looks like any other JSON.

use std::sync::Arc;

use super::{
    call_format::CallFormat,
    call_reading::read_name,
    format::{PromptEnd, ReplyFormat},
    markers::{Match, TextEnd, find_marker, leading_space, match_start, pieces},
    parts::ReplyParts,
    tools::Tool,
};
use crate::model::Tokenizer;

/// A text that begins like a header is content if it goes on for longer than this.
const MAX_HEADER_BYTES: usize = 256;

/// Where in a reply tool calls are looked for.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum CallPlace {
    #[default]
    Nowhere,
    InPlaceOfContent,
    Anywhere,
}

/// What may be removed from the content.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum ContentKind {
    /// Stray markers, and the white space that sets it apart from the other parts.
    Free,
    /// It satisfies a constraint, so only the white space before it.
    Constrained,
    /// Nothing.
    #[default]
    Exact,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    /// The next text shows which part it is.
    BeforePart,
    /// In the reasoning that was opened by the format's thought with this index.
    Reasoning(usize),
    #[default]
    Content,
    /// All the rest is kept for the end.
    Calls,
}

/// Whether a step has got anywhere.
#[derive(PartialEq)]
enum Step {
    GoOn,
    AwaitText,
}

/// Reads one reply. The default takes all of a text as content.
#[derive(Clone, Default)]
pub struct ReplyReader {
    format: Arc<ReplyFormat>,
    prompt_end: PromptEnd,
    /// The tools that were offered, if they are known.
    tools: Option<Arc<[Tool]>>,
    pub call_place: CallPlace,
    pub content_kind: ContentKind,
    state: State,
    /// The text that has not been sorted yet.
    unread: String,
    /// White space before `unread`, which is a part's own only if more of that part follows.
    space: String,
    /// Whether white space at the start of the content belongs to the marker before it.
    follows_marker: bool,
    /// The parts so far.
    pub parts: ReplyParts,
}

impl ReplyReader {
    /// A reader for the reply to a prompt, of whose text the end is enough.
    pub fn after(prompt: &str, format: &Arc<ReplyFormat>) -> Self {
        let prompt_end = format.end_of(prompt);
        let call_place = match &format.calls {
            None => CallPlace::Nowhere,
            Some(calls) if calls.is_bare() => CallPlace::InPlaceOfContent,
            Some(_) => CallPlace::Anywhere,
        };
        // Some templates write a space before every reply.
        let has_space_for_header = !format.content_header.is_empty() && format.content_header.trim().is_empty();

        Self {
            format: format.clone(),
            prompt_end,
            call_place,
            content_kind: ContentKind::Free,
            // A prompt can leave only the format's first thought open.
            state: if prompt_end == PromptEnd::OpenThought { State::Reasoning(0) } else { State::BeforePart },
            follows_marker: has_space_for_header,
            ..Self::default()
        }
    }

    pub fn prompt_end(&self) -> PromptEnd {
        self.prompt_end
    }

    /// Tells it which tools were offered. Their schemas give types to arguments that are written without.
    pub fn set_tools(&mut self, tools: Arc<[Tool]>) {
        // With no tool on offer, JSON that looks like a bare call is content.
        if tools.is_empty() && self.format.calls.as_ref().is_some_and(CallFormat::is_bare) {
            self.call_place = CallPlace::Nowhere;
        }
        self.tools = Some(tools);
    }

    /// Whether a token is left out of the text that is read, as special tokens are unless a marker has them.
    pub fn skips(&self, token: u32, tokenizer: &Tokenizer) -> bool {
        tokenizer.is_special(token) && self.format.marker_tokens.iter().all(|marker| marker.id != token)
    }

    /// Reads more of the reply.
    pub fn push(&mut self, text: &str) {
        self.unread += text;
        self.read(TextEnd::Open);
    }

    /// Reads all that has been held back, since the reply has ended.
    pub fn finish(&mut self) {
        self.read(TextEnd::Final);
        match self.state {
            State::BeforePart => self.begin_content(),
            State::Calls => self.read_calls(),
            State::Reasoning(_) => self.space.clear(),
            State::Content => {}
        }
        self.parts.content += &std::mem::take(&mut self.space);
    }

    /// The parts of a reply that has this text and no more.
    pub fn read_whole(mut self, text: &str) -> ReplyParts {
        self.push(text);
        self.finish();
        self.parts
    }

    fn read(&mut self, end: TextEnd) {
        let format = self.format.clone();
        while !self.unread.is_empty() {
            let step = match self.state {
                State::BeforePart => self.find_part(&format, end),
                State::Reasoning(index) => self.read_reasoning(&format, index, end),
                State::Content => self.read_content(&format, end),
                State::Calls => Step::AwaitText,
            };
            if step == Step::AwaitText {
                return;
            }
        }
    }

    fn take_unread(&mut self, bytes: usize) -> String {
        self.unread.drain(..bytes).collect()
    }

    /// Passes over a marker, and the white space before it.
    fn pass_marker(&mut self, bytes: usize, next: State) {
        self.unread.drain(..bytes);
        self.space.clear();
        self.state = next;
    }

    /// The text at which calls begin, which is empty if none are looked for.
    fn trigger(&self) -> String {
        match &self.format.calls {
            Some(calls) if self.call_place != CallPlace::Nowhere => calls.trigger(),
            _ => String::new(),
        }
    }

    /// Decides which part the unread text begins.
    fn find_part(&mut self, format: &ReplyFormat, end: TextEnd) -> Step {
        let space = self.take_unread(leading_space(&self.unread).len());
        self.space += &space;
        if self.unread.is_empty() {
            return Step::AwaitText;
        }

        for (index, thought) in format.thoughts.iter().enumerate() {
            match match_start(&self.unread, thought.open.trim(), end) {
                Match::Whole => {
                    self.pass_marker(thought.open.trim().len(), State::Reasoning(index));
                    return Step::GoOn;
                }
                Match::Undecided => return Step::AwaitText,
                Match::None => {}
            }
        }

        // Where headers vary, only their first marker is looked for here, and `read_header` reads the rest.
        let header = format.content_header.trim();
        let header_start = if format.header_end().is_some() { pieces(header).next().unwrap_or(header) } else { header };
        let as_header = match_start(&self.unread, header_start, end);
        let as_call = match_start(&self.unread, &self.trigger(), end);
        if as_header == Match::Undecided || as_call == Match::Undecided {
            return Step::AwaitText;
        }

        if let Some(header_end) = format.header_end()
            && (as_header == Match::Whole || as_call == Match::Whole)
        {
            return self.read_header(format, header_end, end);
        }
        if as_call == Match::Whole {
            self.state = State::Calls;
        } else if as_header == Match::Whole {
            self.pass_content_header(header.len());
        } else {
            self.begin_content();
        }
        Step::GoOn
    }

    /// Reads a header that is not the reasoning's. It begins a call if it names a function, and otherwise content.
    fn read_header(&mut self, format: &ReplyFormat, header_end: &str, end: TextEnd) -> Step {
        let searched = &self.unread[..self.unread.floor_char_boundary(MAX_HEADER_BYTES)];
        let Some((header, _)) = searched.split_once(header_end) else {
            if self.unread.len() > MAX_HEADER_BYTES {
                self.begin_content();
                return Step::GoOn;
            }
            // A header that the end of the reply has cut short belongs to no part, and is dropped.
            if end == TextEnd::Final {
                self.unread.clear();
            }
            return Step::AwaitText;
        };
        let header_bytes = header.len() + header_end.len();

        // Models put the name elsewhere in the header than their templates do, so the header is written anew.
        let trigger = self.trigger();
        if let Some(calls) = &format.calls
            && !trigger.is_empty()
            && let Some((_, named)) = header.split_once(&trigger)
            && let Some((name, _)) = read_name(named)
        {
            let usual_header = [calls.opening.trim_start(), name, calls.after_name()].concat();
            self.unread.replace_range(..header_bytes, &usual_header);
            self.state = State::Calls;
        } else {
            self.pass_content_header(header_bytes);
        }
        Step::GoOn
    }

    fn pass_content_header(&mut self, bytes: usize) {
        // The content may yet begin with reasoning in the usual tags.
        self.pass_marker(bytes, State::BeforePart);
        self.follows_marker = false;
    }

    fn begin_content(&mut self) {
        let is_padding = match self.content_kind {
            ContentKind::Free => self.follows_marker,
            ContentKind::Constrained => true,
            ContentKind::Exact => false,
        };
        if is_padding {
            self.space.clear();
        }
        // Content that goes on after another part begins on a new line.
        if !self.parts.content.is_empty() {
            self.space = "\n".into();
        }
        self.state = State::Content;
    }

    fn read_reasoning(&mut self, format: &ReplyFormat, index: usize, end: TextEnd) -> Step {
        let close = &format.thoughts[index].close;
        // An exact content follows all of the marker's white space, which its constraint sees to.
        let close = if self.content_kind == ContentKind::Exact { close.trim_start() } else { close.trim() };
        let mut markers = vec![close];
        markers.extend(format.marker_tokens.iter().map(|token| token.text.as_str()));

        let found = find_marker(&self.unread, &markers, end);
        let text = self.take_unread(found.plain_bytes);
        if self.parts.reasoning.is_empty() {
            append(&mut self.parts.reasoning, &mut self.space, text.trim_start());
        } else {
            append(&mut self.parts.reasoning, &mut self.space, &text);
        }

        let Some(marker) = found.marker else { return Step::AwaitText };
        if markers[marker] == close {
            self.pass_marker(close.len(), State::BeforePart);
            self.follows_marker = true;
        } else {
            self.unread.drain(..markers[marker].len());
        }
        Step::GoOn
    }

    fn read_content(&mut self, format: &ReplyFormat, end: TextEnd) -> Step {
        let is_free = self.content_kind == ContentKind::Free;
        if self.content_kind == ContentKind::Constrained && self.parts.content.is_empty() {
            self.take_unread(leading_space(&self.unread).len());
        }

        // Content is ended by one of these two markers, or by neither. One that is left empty is never found.
        let mut next_part = String::new();
        let mut trigger = String::new();
        if is_free && format.header_end().is_some() {
            // What closes a thought closes any other message too.
            next_part.extend(format.thought().map(|thought| thought.close.trim()));
        } else if self.call_place == CallPlace::Anywhere {
            trigger = self.trigger();
        }

        let mut markers = vec![next_part.as_str(), &trigger];
        if is_free {
            markers.extend(format.marker_tokens.iter().map(|token| token.text.as_str()));
        }
        let found = find_marker(&self.unread, &markers, end);
        let text = self.take_unread(found.plain_bytes);
        append(&mut self.parts.content, &mut self.space, &text);
        // White space is held back only because it may be what sets a call apart.
        if trigger.is_empty() {
            self.parts.content += &std::mem::take(&mut self.space);
        }

        let Some(marker) = found.marker.map(|index| markers[index]) else { return Step::AwaitText };
        if marker == next_part {
            self.pass_marker(marker.len(), State::BeforePart);
        } else if marker == trigger {
            self.state = State::Calls;
        } else {
            self.unread.drain(..marker.len());
        }
        Step::GoOn
    }

    /// Reads the calls, and adds any other text among them to the content.
    fn read_calls(&mut self) {
        let format = self.format.clone();
        let Some(call_format) = &format.calls else { return };
        let trigger = call_format.trigger();
        let tools = self.tools.as_deref().unwrap_or_default();
        let text = std::mem::take(&mut self.unread);

        // Each turn of the loop reads one run of calls, and the text up to the next. What is left is no call.
        let mut other_texts = Vec::new();
        let mut rest = text.as_str();
        while let Some((calls, after)) = call_format.read(rest, tools) {
            let are_offered = calls.iter().all(|call| tools.iter().any(|tool| tool.name == call.name));
            if call_format.is_bare() && self.tools.is_some() && !are_offered {
                break;
            }
            self.parts.tool_calls.extend(calls);

            let (other_text, next_calls) = after.split_at(after.find(&trigger).unwrap_or(after.len()));
            other_texts.push(other_text.trim());
            rest = next_calls;
        }
        other_texts.push(rest);

        if self.parts.content.is_empty() {
            self.space.clear();
        }
        for other_text in other_texts.into_iter().filter(|other_text| !other_text.is_empty()) {
            self.parts.content += &self.space;
            self.parts.content += other_text;
            self.space = "\n".into();
        }
        self.space.clear();
    }
}

/// Adds a text to a part. White space at its end waits in `space`, until more text follows.
fn append(part: &mut String, space: &mut String, text: &str) {
    let visible = text.trim_end();
    if !visible.is_empty() {
        *part += &std::mem::take(space);
        *part += visible;
    }
    *space += &text[visible.len()..];
}
