//! Gives a student's divergence from its teachers on the rows of one set, without a gradient.
//!
//! A row without a reply is always judged on its teacher's, even under `on_policy`, so that every checkpoint and every
//! mix is judged on the same tokens.

use std::{
    cell::{OnceCell, RefCell},
    collections::HashMap,
    rc::Rc,
};

use super::{Teachers, Teaching, Writer, WrittenReplies};
use crate::{
    config::TrainConfig,
    data::{Lesson, LoadedSet},
    error::Result,
    graph::Pause,
    infer::{LossSum, Runner},
};

/// So many sequences are judged at once, whatever `eval_batch_size` is. In 16 bits, the reply that a teacher writes
/// depends a little on what shares its batch.
pub const SEQUENCES_IN_A_BATCH: usize = 8;

/// How a student does on one lesson.
#[derive(Clone, Copy, Default)]
pub struct TaughtScore {
    /// Its cross-entropy on the reply that is taught.
    pub loss: LossSum,
    pub divergence: LossSum,
}

/// An objective with a teacher, on one set. Each reply is written once, however many models are judged.
pub struct TeacherJudge {
    config: TrainConfig,
    /// The teachers are loaded when they are first needed.
    teaching: OnceCell<Rc<Teaching>>,
    written: RefCell<WrittenReplies>,
}

impl TeacherJudge {
    pub fn new(config: &TrainConfig) -> Self {
        Self { config: config.clone(), teaching: OnceCell::new(), written: RefCell::default() }
    }

    /// Makes it use the teachers that a run has loaded.
    pub fn with_teaching(self, teaching: Rc<Teaching>) -> Self {
        Self { teaching: OnceCell::from(teaching), ..self }
    }

    /// The score of each lesson. On a slider's second side, the student's adapters are at the negative of their scales.
    pub fn judge(
        &self,
        student: &Runner,
        set: &LoadedSet,
        lessons: &[Lesson],
        pause: Pause,
    ) -> Result<Vec<TaughtScore>> {
        let teaching = self.teaching_for(student)?;
        self.write_missing(teaching, set, lessons, pause)?;

        let mut scores = HashMap::new();
        for batch in teaching.batches(&set.data, lessons, &self.written.borrow(), SEQUENCES_IN_A_BATCH)? {
            let states = batch.teacher.teacher_states(&batch.of_teacher, pause)?;
            let student = Runner { attached: student.attached.scaled(batch.scale), ..student.clone() };
            let tokens = student.compare(&batch.of_student, &states, teaching.divergence, pause)?;

            let losses = batch.of_student.by_sequence(&tokens.losses);
            let divergences = batch.of_student.by_sequence(&tokens.divergences);
            for (place, &lesson) in batch.lessons.iter().enumerate() {
                let score =
                    TaughtScore { loss: LossSum::of(losses[place]), divergence: LossSum::of(divergences[place]) };
                scores.insert(lesson, score);
            }
        }
        Ok(lessons.iter().map(|lesson| scores.get(lesson).copied().unwrap_or_default()).collect())
    }

    fn teaching_for(&self, student: &Runner) -> Result<&Teaching> {
        if let Some(teaching) = self.teaching.get() {
            return Ok(teaching);
        }
        let teachers = Teachers::plan(&self.config, &student.model)?;
        let teaching = Teaching::of(&self.config, &teachers, &student.model)?;
        Ok(self.teaching.get_or_init(|| teaching.into()))
    }

    fn write_missing(&self, teaching: &Teaching, set: &LoadedSet, lessons: &[Lesson], pause: Pause) -> Result<()> {
        let mut missing = lessons.to_vec();
        missing.retain(|lesson| set.data.is_unanswered(lesson.sequence) && !self.written.borrow().contains_key(lesson));

        let replies = teaching.write(set, &missing, Writer::Teacher, pause)?;
        self.written.borrow_mut().extend(missing.into_iter().zip(replies));
        Ok(())
    }
}
