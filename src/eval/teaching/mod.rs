//! Compares a student with its teachers, for distillation, for sliders from words, and for keeping the base.
//!
//! `teachers` opens their models and adapters. `lessons` has them write the replies that rows lack, and packs what each
//! side reads. `judge` gives a student's divergence from them on a set.

mod judge;
mod lessons;
mod teachers;

pub use judge::{SEQUENCES_IN_A_BATCH, TeacherJudge};
pub use lessons::{LessonBatch, Teaching, Writer, WrittenReplies, reply_to};
pub use teachers::Teachers;
