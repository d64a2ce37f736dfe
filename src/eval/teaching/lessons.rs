//! Writes the replies that a dataset's lessons lack, and packs lessons into batches for a student and a teacher.

use std::{collections::HashMap, sync::Arc};

use super::Teachers;
use crate::{
    config::TrainConfig,
    data::{Batch, Dataset, Lesson, LoadedSet, OwnedSequence},
    error::{Error, Result},
    graph::Pause,
    infer::{Request, Runner, Sampling, generate_in_order},
    model::Model,
    nn::Attached,
    ops::Divergence,
    random::Key,
};

/// The tokens of the replies that a model has written, each with the one that ended it.
pub type WrittenReplies = HashMap<Lesson, Vec<u32>>;

/// Teachers that have been loaded, with the settings by which they teach.
pub struct Teaching {
    student: Arc<Model>,
    /// One for each source in `data_dir`.
    teachers: Vec<Runner>,
    /// For each side, the factor on the student's adapters.
    scales: Vec<f32>,
    pub divergence: Divergence,
    /// The most tokens in a reply that is written.
    reply_limit: usize,
}

/// Who writes a lesson's reply.
#[derive(Clone, Copy)]
pub enum Writer<'a> {
    /// Its teacher, greedily.
    Teacher,
    /// The student, with the config's sampling. A reply's draws depend only on `seed` and its lesson.
    Student { adapters: &'a Attached, config: &'a TrainConfig, seed: Key },
}

/// Lessons that have one side and one teacher, as each model reads them. Both batches have the same trained tokens.
pub struct LessonBatch {
    pub lessons: Vec<Lesson>,
    pub of_student: Batch,
    pub of_teacher: Batch,
    pub teacher: Runner,
    /// The factor on the student's adapters.
    pub scale: f32,
}

impl Teaching {
    /// The config's objective.
    pub fn of(config: &TrainConfig, teachers: &Teachers, student: &Arc<Model>) -> Result<Self> {
        Ok(Self {
            student: student.clone(),
            teachers: teachers.load(student)?,
            scales: config.taught_sides().iter().map(|side| side.scale).collect(),
            divergence: Divergence { beta: config.beta() as f32 },
            reply_limit: config.max_completion_length.get(),
        })
    }

    /// The student's base as the teacher of drift, on replies of at most `reply_limit` tokens.
    pub fn by_base(student: &Arc<Model>, reply_limit: usize) -> Result<Self> {
        let teachers = Teachers::base().load(student)?;
        Ok(Self { student: student.clone(), teachers, scales: vec![1.0], divergence: Divergence::FORWARD, reply_limit })
    }

    fn teacher_of(&self, data: &Dataset, lesson: Lesson) -> Result<&Runner> {
        let teacher = self.teachers.get(data.source_of(lesson.sequence));
        teacher.ok_or_else(|| Error::failure("a row is from a source that has no teacher"))
    }

    /// A reply for each of these lessons, which are unanswered.
    pub fn write(&self, set: &LoadedSet, lessons: &[Lesson], writer: Writer, pause: Pause) -> Result<Vec<Vec<u32>>> {
        // The student's adapters at each side's scale. Rows that hold the same `Arc` can share a prefix.
        let mut student_adapters = Vec::new();
        if let Writer::Student { adapters, .. } = writer {
            student_adapters = self.scales.iter().map(|&scale| adapters.scaled(scale)).collect();
        }

        // A decoder serves one model, and sources may have different ones.
        let mut by_model: Vec<ModelRequests> = Vec::new();
        for (place, &lesson) in lessons.iter().enumerate() {
            let (model, request) = self.request(set, lesson, writer, &student_adapters)?;
            match by_model.iter_mut().find(|earlier| Arc::ptr_eq(earlier.model, model)) {
                Some(earlier) => earlier.requests.push((place, request)),
                None => by_model.push(ModelRequests { model, requests: vec![(place, request)] }),
            }
        }

        let mut replies = vec![Vec::new(); lessons.len()];
        for ModelRequests { model, requests } in by_model {
            generate_in_order(model, requests.into_iter().map(Ok), pause, &mut |place, reply| {
                let reply = reply.map_err(|error| Error::failure(format!("a reply could not be written: {error}")))?;
                // A teacher's table may have padding that the student's lacks.
                let is_known = |id: &u32| (*id as usize) < self.student.vocabulary();
                replies[place] = reply.ids.into_iter().take_while(is_known).collect();
                Ok(())
            })?;
        }
        Ok(replies)
    }

    /// The request for a lesson's reply, and the model that is to serve it.
    fn request(
        &self,
        set: &LoadedSet,
        lesson: Lesson,
        writer: Writer,
        student_adapters: &[Arc<Attached>],
    ) -> Result<(&Arc<Model>, Request)> {
        let teacher = self.teacher_of(&set.data, lesson)?;
        let no_reply = &[];
        let prompts = set.data.lesson_tokens(lesson, no_reply);
        let student_prompt = prompts.student.as_sequence().ids();
        let teacher_prompt = prompts.teacher.as_sequence().ids();

        // Whoever writes the reply, both models must read it.
        let room = self.student.room_after(student_prompt.len()).min(teacher.model.room_after(teacher_prompt.len()));
        let greedy = Sampling::greedy(self.reply_limit.min(room));
        let stops = &set.encoder.stops;

        match writer {
            Writer::Teacher => {
                Ok((&teacher.model, Request::new(teacher_prompt, teacher.attached.clone(), stops, greedy)))
            }
            Writer::Student { config, seed, .. } => {
                let TrainConfig { temperature, top_p, top_k, .. } = *config;
                let Key(seed) = seed.with(lesson.sequence as u64).with(lesson.side as u64);
                let sampling = Sampling { temperature, top_p, top_k, seed, ..greedy };
                let attached = student_adapters[lesson.side].clone();
                Ok((&self.student, Request::new(student_prompt, attached, stops, sampling)))
            }
        }
    }

    /// Packs lessons into batches of at most `batch_size`. A lesson with nothing to train is left out.
    pub fn batches(
        &self,
        data: &Dataset,
        lessons: &[Lesson],
        written: &WrittenReplies,
        batch_size: usize,
    ) -> Result<Vec<LessonBatch>> {
        let group_of = |lesson: &Lesson| (lesson.side, data.source_of(lesson.sequence));
        let mut lessons = lessons.to_vec();
        lessons.retain(|&lesson| trained_tokens(data, lesson, written) > 0);
        lessons.sort_by_key(group_of);

        let mut batches = Vec::new();
        for group in lessons.chunk_by(|a, b| group_of(a) == group_of(b)) {
            for lessons in group.chunks(batch_size) {
                batches.push(self.batch_of(data, lessons, written)?);
            }
        }
        Ok(batches)
    }

    fn batch_of(&self, data: &Dataset, lessons: &[Lesson], written: &WrittenReplies) -> Result<LessonBatch> {
        let mut of_student = Vec::new();
        let mut of_teacher = Vec::new();
        for &lesson in lessons {
            let tokens = data.lesson_tokens(lesson, reply_to(lesson, written));
            of_student.push(tokens.student);
            of_teacher.push(tokens.teacher);
        }

        let teacher = self.teacher_of(data, lessons[0])?;
        Ok(LessonBatch {
            lessons: lessons.into(),
            of_student: Batch::new(of_student.iter().map(OwnedSequence::as_sequence), self.student.rope_switch_length),
            of_teacher: Batch::new(of_teacher.iter().map(OwnedSequence::as_sequence), teacher.model.rope_switch_length),
            teacher: teacher.clone(),
            scale: self.scales[lessons[0].side],
        })
    }
}

/// The requests that one model is to serve, each with its lesson's place in the list.
struct ModelRequests<'a> {
    model: &'a Arc<Model>,
    requests: Vec<(usize, Request)>,
}

/// The reply that has been written for a lesson. One that has its own has none.
pub fn reply_to(lesson: Lesson, written: &WrittenReplies) -> &[u32] {
    written.get(&lesson).map_or(&[], Vec::as_slice)
}

/// How many of a lesson's tokens are trained.
fn trained_tokens(data: &Dataset, lesson: Lesson, written: &WrittenReplies) -> usize {
    data.lesson_tokens(lesson, reply_to(lesson, written)).student.as_sequence().trained().count()
}
