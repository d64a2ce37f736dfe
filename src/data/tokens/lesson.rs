//! What a dataset has for training towards a teacher: each sequence's prompt as its teacher sees it, and which sequences
//! still lack a reply.
//!
//! Teacher and student get the same tokens from the first trained one on. So only the teacher's prompt is kept, and none
//! at all if it is the student's.

use super::{
    dataset::{Dataset, span},
    encoded_row::EncodedRow,
    encoder::Encoder,
    reference::WholeReply,
    sequence::{OwnedSequence, Sequence},
};
use crate::{
    config::{SliderSentences, TeacherPrompt},
    data::row::Content,
    error::{Result, bail},
};

/// One of a dataset's sequences on one of the sides on which it is taught.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lesson {
    /// The sequence's index in an epoch.
    pub sequence: usize,
    /// The index among `TrainConfig::taught_sides`.
    pub side: usize,
}

/// A lesson's tokens as each model sees them.
pub struct LessonTokens {
    pub student: OwnedSequence,
    pub teacher: OwnedSequence,
}

/// The lessons of a dataset's stored sequences.
#[derive(Default)]
pub struct StoredLessons {
    /// The teachers' prompts one after another: each side's for the first sequence, then for the second, and so on.
    pub prompt_tokens: Vec<u32>,
    /// Where each of those ends. An empty one stands for the student's own.
    pub prompt_ends: Vec<u64>,
    /// The sorted indices of the sequences whose last reply is only a placeholder, and is to be written.
    pub unanswered: Vec<u32>,
}

impl StoredLessons {
    pub fn push_prompt(&mut self, prompt: &[u32]) {
        self.prompt_tokens.extend(prompt);
        self.prompt_ends.push(self.prompt_tokens.len() as u64);
    }
}

impl Encoder {
    /// Gives a row that has been encoded for the student its teachers' prompts.
    pub(super) fn add_lessons(&self, content: &Content, encoded: &mut EncodedRow) -> Result<()> {
        encoded.teacher_prompts = vec![Vec::new(); encoded.sequences.len()];
        for side in &self.taught_sides {
            let prompts = self.teacher_prompts(content, &side.prompt, encoded.sequences.len())?;
            for (of_sequence, prompt) in encoded.teacher_prompts.iter_mut().zip(prompts) {
                of_sequence.push(prompt);
            }
        }
        self.cut_for_teachers(encoded);

        // A row that is cut has lost its end, where the placeholder was.
        encoded.is_unanswered = self.is_answered_by_model(content) && !encoded.cut;
        Ok(())
    }

    /// Whether a row's last reply is a placeholder for one that a model writes.
    pub(super) fn is_answered_by_model(&self, content: &Content) -> bool {
        !self.taught_sides.is_empty() && content.lacks_last_reply()
    }

    /// Cuts each sequence that would not fit the model's context after a teacher's prompt, which may be the longer one.
    fn cut_for_teachers(&self, encoded: &mut EncodedRow) {
        for (index, (tokens, prompts)) in encoded.sequences.iter_mut().zip(&encoded.teacher_prompts).enumerate() {
            let Some(longest_prompt) = prompts.iter().map(Vec::len).max() else { continue };
            let added = longest_prompt.saturating_sub(Sequence(tokens).first_prompt_length());
            let limit = self.context.max(self.max_seq_length) - added;
            if tokens.len() <= limit {
                continue;
            }

            if let Some(reply) = WholeReply::of(Sequence(&tokens[..limit]), Sequence(tokens), self) {
                encoded.whole_replies.entry(index).or_insert(reply);
            }
            tokens.truncate(limit);
            encoded.cut = true;
        }
    }

    /// A row with this system prompt in place of its own, unless it is a plain text.
    fn with_system_prompt(&self, content: &Content, system_prompt: Option<String>) -> Option<Content> {
        if self.has_system_role() {
            return content.with_system_prompt(system_prompt);
        }

        let mut changed = content.with_system_prompt(None)?;
        if let Some(system_prompt) = system_prompt {
            changed.edit_first_message(|message| SliderSentences::before_message(&system_prompt, message));
        }
        Some(changed)
    }

    /// The teacher's prompt for each of the first `count` sequences of a row.
    fn teacher_prompts(&self, content: &Content, prompt: &TeacherPrompt, count: usize) -> Result<Vec<Vec<u32>>> {
        let of_student = content.system_prompt().or(self.system_prompt.as_deref());
        let system_prompt = match prompt {
            TeacherPrompt::Same => return Ok(vec![Vec::new(); count]),
            TeacherPrompt::Replaced(system_prompt) => system_prompt.clone(),
            TeacherPrompt::FollowedBy(sentence) => Some(SliderSentences::system_prompt(of_student, sentence)),
        };
        let (Some(encoder), Some(content)) = (&self.teacher_encoder, self.with_system_prompt(content, system_prompt))
        else {
            bail!("it is a plain text, which has no place for the teacher's system prompt");
        };

        let encoded = encoder.encode(&content)?;
        if encoded.sequences.len() < count {
            bail!("with the teacher's system prompt, it is longer than the model's context, {} tokens", self.context);
        }
        Ok(encoded.sequences().take(count).map(Sequence::first_prompt).collect())
    }
}

impl Dataset {
    /// On how many sides each sequence is taught.
    pub fn side_count(&self) -> usize {
        self.lessons.prompt_ends.len() / self.sequence_ends.len().max(1)
    }

    /// The lessons of these sequences, a side at a time.
    pub fn lessons_of(&self, sequences: &[usize]) -> Vec<Lesson> {
        let mut lessons = Vec::new();
        for side in 0..self.side_count() {
            lessons.extend(sequences.iter().map(|&sequence| Lesson { sequence, side }));
        }
        lessons
    }

    /// Whether a model must write the last reply of the sequence with this index.
    pub fn is_unanswered(&self, sequence: usize) -> bool {
        self.lessons.unanswered.binary_search(&(self.stored_index(sequence) as u32)).is_ok()
    }

    /// The index in `data_dir` of the source that a sequence comes from.
    pub fn source_of(&self, sequence: usize) -> usize {
        let row = self.row_of(sequence);
        let mut rows_so_far = 0;
        for source in &self.sources {
            rows_so_far += source.rows;
            if row < rows_so_far {
                return source.index;
            }
        }
        0
    }

    /// A lesson's tokens. If it is unanswered, `written` is its last reply, and with no reply they are the prompts for one.
    pub fn lesson_tokens(&self, lesson: Lesson, written: &[u32]) -> LessonTokens {
        let sequence = self.sequence(lesson.sequence);
        let student =
            if self.is_unanswered(lesson.sequence) { sequence.with_last_reply(written) } else { sequence.to_owned() };

        let teacher_prompt = self.teacher_prompt(lesson);
        let teacher = if teacher_prompt.is_empty() {
            student.clone()
        } else {
            student.with_start(sequence.first_prompt_length(), teacher_prompt)
        };
        LessonTokens { student, teacher }
    }

    /// The most tokens by which a teacher's prompt is longer than the student's.
    pub fn most_added_by_teacher(&self) -> usize {
        if self.lessons.prompt_tokens.is_empty() {
            return 0;
        }

        let mut most = 0;
        for sequence in 0..self.len() {
            let of_student = self.sequence(sequence).first_prompt_length();
            for lesson in self.lessons_of(&[sequence]) {
                most = most.max(self.teacher_prompt(lesson).len().saturating_sub(of_student));
            }
        }
        most
    }

    pub(super) fn teacher_prompt(&self, Lesson { sequence, side }: Lesson) -> &[u32] {
        let index = self.stored_index(sequence) * self.side_count() + side;
        &self.lessons.prompt_tokens[span(&self.lessons.prompt_ends, index)]
    }
}
