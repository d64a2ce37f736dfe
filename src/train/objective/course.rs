//! Trains on a dataset's lessons: the part that distillation, sliders and `keep` have in common.
//!
//! A teacher's reply is written when it is first needed, and kept. In 16 bits it depends a little on what shares its
//! batch, so it is always written with the same neighbours. A resumed run then has the same replies without storing any.

use std::rc::Rc;

use super::interface::{Pass, Step};
use crate::{
    data::{Lesson, LoadedSet},
    error::Result,
    eval::teaching::{LessonBatch, Teaching, Writer, WrittenReplies, reply_to},
    graph::Pause,
    train::{
        ranks,
        step::{PassLoss, TaughtPass},
    },
};

/// The replies of so many sequences are written together, so that each weight is read once for all of them.
pub const WRITTEN_TOGETHER: usize = 16;

/// A dataset with its teachers, and the replies that have been written for it.
pub struct Course {
    teaching: Rc<Teaching>,
    set: LoadedSet,
    /// The sequences' indices, in the order in which they are first trained.
    pub order: Vec<usize>,
    /// Each sequence's place in that order.
    places: Vec<usize>,
    written: WrittenReplies,
}

/// What the passes over some lessons have given, over all ranks.
pub struct Taught {
    /// The mean over their trained tokens.
    pub divergence: f64,
    pub trained_tokens: usize,
    /// The student's tokens, with its prompts.
    pub tokens: usize,
}

impl Course {
    pub fn new(teaching: Rc<Teaching>, set: LoadedSet, order: Vec<usize>) -> Self {
        let mut places = vec![0; order.len()];
        for (place, &index) in order.iter().enumerate() {
            places[index] = place;
        }
        Self { teaching, set, order, places, written: WrittenReplies::new() }
    }

    /// Has the teachers write the replies that these sequences lack.
    pub fn write_by_teacher(&mut self, sequences: &[usize], pause: Pause) -> Result<()> {
        for &sequence in sequences {
            let is_written = self.written.contains_key(&Lesson { sequence, side: 0 });
            if is_written || !self.set.data.is_unanswered(sequence) {
                continue;
            }

            let start = self.places[sequence] / WRITTEN_TOGETHER * WRITTEN_TOGETHER;
            let neighbours = self.order[start..self.order.len().min(start + WRITTEN_TOGETHER)].to_vec();
            self.write(&neighbours, Writer::Teacher, pause)?;
        }
        Ok(())
    }

    /// Has the student write those replies, for one step.
    pub fn write_by_student(&mut self, sequences: &[usize], student: Writer, pause: Pause) -> Result<()> {
        self.written.clear();
        self.write(sequences, student, pause)
    }

    /// Each rank writes its share of the replies, and all get all.
    fn write(&mut self, sequences: &[usize], writer: Writer, pause: Pause) -> Result<()> {
        let mut lessons = self.set.data.lessons_of(sequences);
        lessons.retain(|lesson| self.set.data.is_unanswered(lesson.sequence));

        let local = self.write_share(&lessons, writer, pause);
        // Ranks exchange floats, so the last two arguments convert a token id to one and back.
        let replies = ranks::gather(local, lessons.len(), f64::from, |id| id as u32)?;
        self.written.extend(lessons.into_iter().zip(replies));
        Ok(())
    }

    /// The reply of each lesson that is in this rank's share, and no tokens for the others.
    fn write_share(&self, lessons: &[Lesson], writer: Writer, pause: Pause) -> Result<Vec<Vec<u32>>> {
        let all_places: Vec<_> = (0..lessons.len()).collect();
        let places = ranks::share(&all_places);
        let share: Vec<_> = places.iter().map(|&place| lessons[place]).collect();

        let mut replies = vec![Vec::new(); lessons.len()];
        for (&place, reply) in places.iter().zip(self.teaching.write(&self.set, &share, writer, pause)?) {
            replies[place] = reply;
        }
        Ok(replies)
    }

    /// Adds the gradient of `weight` times the mean divergence on these sequences, of which this rank runs its share.
    pub fn train(&self, step: &Step, sequences: &[usize], weight: f64, pass: Pass) -> Result<Taught> {
        let data = &self.set.data;
        let mut trained_tokens = 0;
        let mut tokens = 0;
        for lesson in data.lessons_of(sequences) {
            let student = data.lesson_tokens(lesson, reply_to(lesson, &self.written)).student;
            trained_tokens += student.as_sequence().trained().count();
            tokens += student.as_sequence().len();
        }

        // Each rank divides by the same total, so the sum of their gradients is that of the mean.
        let divisor = trained_tokens.max(1) as f64;
        let local = self.train_share(step, ranks::share(sequences), weight / divisor, pass);
        let sums = ranks::sum_or_fail(local.map(|sum| vec![sum]), 1)?;
        Ok(Taught { divergence: sums[0] / divisor, trained_tokens, tokens })
    }

    /// Runs the lessons of these sequences forward and backward, and gives the sum of their tokens' divergences.
    fn train_share(&self, step: &Step, sequences: &[usize], token_weight: f64, pass: Pass) -> Result<f64> {
        let data = &self.set.data;
        let batch_size = ranks::per_rank_batch_size(step.config.train_batch_size.get());

        let mut sum = 0.0;
        for batch in self.teaching.batches(data, &data.lessons_of(sequences), &self.written, batch_size)? {
            let LessonBatch { of_student, of_teacher, mut teacher, scale, .. } = batch;
            // A teacher on the same base must round as the student does, or the two would differ before the first step.
            teacher.compute = Some(step.plan.training_compute()?);
            let taught = TaughtPass {
                teacher: &teacher,
                teacher_batch: &of_teacher,
                divergence: self.teaching.divergence,
                scale,
                token_weight,
                sum: &mut sum,
            };
            pass(&of_student, PassLoss::Divergence(taught))?;
        }
        Ok(sum)
    }
}
