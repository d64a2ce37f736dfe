//! Distillation, of which a slider from words is one case. The loss is a trained token's divergence from its teacher, on
//! average over the whole step and over both of a slider's sides.

use std::{collections::HashMap, rc::Rc};

use super::{
    course::Course,
    interface::{Objective, Pass, Step, StepFigures},
};
use crate::{
    data::{LoadedSet, Split},
    error::Result,
    eval::teaching::{SEQUENCES_IN_A_BATCH, TeacherJudge, Teaching, Writer},
    graph::Pause,
    infer::LossSum,
    random::Key,
    runs::metrics::MetricsRow,
    train::{plan::RunPlan, ranks},
};

pub struct Distill {
    teaching: Rc<Teaching>,
    course: Course,
    /// One for each set of validation rows, by its name.
    judges: HashMap<String, TeacherJudge>,
}

impl Distill {
    pub fn new(plan: &RunPlan) -> Result<Self> {
        let config = &plan.experiment.train;
        let teaching = Rc::new(Teaching::of(config, &plan.teachers, &plan.model)?);
        let first_epoch = 0;
        let order = plan.schedule().order(config, first_epoch);
        let course = Course::new(teaching.clone(), plan.corpus.train_set(), order);
        Ok(Self { teaching, course, judges: HashMap::new() })
    }

    /// The divergence on a set, of which each rank scores its share.
    fn divergence_on(&mut self, step: &Step, set: &LoadedSet, pause: Pause) -> Result<LossSum> {
        let local = self.judge_share(step, set, pause);
        let sums = ranks::sum_or_fail(local.map(|total| vec![total.sum, total.tokens as f64]), 2)?;
        Ok(LossSum { sum: sums[0], tokens: sums[1] as usize })
    }

    fn judge_share(&mut self, step: &Step, set: &LoadedSet, pause: Pause) -> Result<LossSum> {
        let new_judge = || TeacherJudge::new(step.config).with_teaching(self.teaching.clone());
        let judge = self.judges.entry(set.name.clone()).or_insert_with(new_judge);

        let all: Vec<_> = (0..set.data.len()).collect();
        let mut total = LossSum::default();
        for sequences in ranks::share(&all).chunks(SEQUENCES_IN_A_BATCH) {
            for score in judge.judge(&step.policy, set, &set.data.lessons_of(sequences), pause)? {
                total.add(score.divergence);
            }
        }
        Ok(total)
    }
}

impl Objective for Distill {
    fn prepare(&mut self, step: &Step, pause: Pause) -> Result<()> {
        let config = step.config;
        if !config.on_policy {
            return self.course.write_by_teacher(step.rows, pause);
        }

        let seed = Key(config.seed).named("replies").with(step.done as u64);
        let student = Writer::Student { adapters: &step.policy.attached, config, seed };
        self.course.write_by_student(step.rows, student, pause)
    }

    fn run_passes(&mut self, step: &Step, pass: Pass) -> Result<StepFigures> {
        let weight = 1.0;
        let taught = self.course.train(step, step.rows, weight, pass)?;
        Ok(StepFigures {
            loss: Some(taught.divergence),
            trained_tokens: taught.trained_tokens,
            tokens: taught.tokens,
            ..StepFigures::default()
        })
    }

    fn validate(&mut self, step: &Step, row: &mut MetricsRow, pause: Pause) -> Result<()> {
        let corpus = &step.plan.corpus;
        let mut total = LossSum::default();

        // With several sources, each one's validation rows are a set, and the whole split is their sum.
        for set in &corpus.source_sets {
            let of_source = self.divergence_on(step, set, pause)?;
            row.set_losses.insert(set.name.clone(), of_source.mean().unwrap_or(0.0));
            total.add(of_source);
        }
        if corpus.source_sets.is_empty()
            && let Some(val) = corpus.split(Split::Val)
        {
            total = self.divergence_on(step, &val, pause)?;
        }

        row.eval_loss = total.mean();
        Ok(())
    }
}
