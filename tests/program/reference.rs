//! Compares the binary's losses, gradient norms and generated tokens with those of transformers and PEFT.
//!
//! The expected numbers, for tiny models, are in each cases.json under tests/reference, which make.py and
//! the other generators there write.

use std::process::Command;

use fancy_regex::Regex;
use serde_json::Value;

use crate::support::*;

/// Makes a CPU run the composed backend, in the precision that is asked for.
const COMPOSED: [(&str, &str); 1] = [("LORADECK_KERNELS", "portable")];

/// A folder of cases under tests/reference, and how many it has.
#[derive(Clone, Copy)]
pub struct Cases {
    name: &'static str,
    count: usize,
}

/// The older families, and every option of training, mixing and export.
pub const OPTIONS: Cases = Cases { name: "cases", count: 87 };
/// The hybrid and sparse families, and quantised checkpoints.
pub const FAMILIES: Cases = Cases { name: "families", count: 148 };
/// DPO, ORPO and SimPO, whose numbers are TRL's, and trained embeddings.
pub const OBJECTIVES: Cases = Cases { name: "objectives", count: 17 };
/// Distillation and sliders from words, with TRL's divergence.
pub const TEACHERS: Cases = Cases { name: "teachers", count: 8 };
/// Data, templates and tokenizers as other tools write them. These cases are written by no generator.
const INPUTS: Cases = Cases { name: "inputs", count: 22 };

impl Cases {
    fn folder(self) -> String {
        format!("{ROOT}/tests/reference/{}", self.name)
    }
}

/// Runs reference cases with one backend and precision.
pub struct Checker<'a> {
    pub cases: Cases,
    /// Environment variables and flags for every command.
    pub variables: &'a [(&'a str, &'a str)],
    pub flags: &'a str,
    /// The relative tolerance for a loss. That for a gradient norm is ten times as large.
    pub tolerance: f64,
}

fn strings(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|word| word.as_str().unwrap()).collect()
}

fn text<'a>(case: &'a Value, key: &str) -> &'a str {
    case[key].as_str().unwrap()
}

/// Whether the case with this name is also run in bf16 and in fp16.
fn is_run_in_sixteen_bits(name: &str) -> bool {
    let others =
        ["variants/dora", "variants/allbias", "kinds/together", "trainer/checkpointing", "gptoss/train-experts"];
    name.ends_with("/train") || others.contains(&name)
}

impl Checker<'_> {
    fn command(&self, project: &Project, arguments: &[&str]) -> Command {
        let mut command = project.command("");
        command.args(arguments).current_dir(self.cases.folder());
        command.envs(self.variables.iter().copied()).args(self.flags.split_whitespace());
        command
    }

    /// Runs the binary with `arguments` and then `flags`, and parses what it printed.
    fn run(&self, project: &Project, arguments: &[&str], flags: &[&str]) -> Value {
        json_of(&mut self.command(project, &[arguments, flags].concat()))
    }

    /// Runs `eval` with `flags`, and compares the mean loss and each row's loss with those of the case.
    fn check_loss(&self, project: &Project, case: &Value, flags: &[&str]) {
        let found = self.run(project, &["eval", "--data", text(case, "data")], flags);
        let losses = found["row_losses"].as_array().unwrap();
        let expected_losses = case["row_losses"].as_array().unwrap();
        assert_eq!(found["tokens"], case["tokens"], "{}", case["name"]);
        assert_eq!(losses.len(), expected_losses.len(), "{}", case["name"]);

        let what = format!("a loss of {}", case["name"]);
        for (loss, expected) in losses.iter().zip(expected_losses) {
            assert_close(loss, expected, self.tolerance, &what);
        }
        if let Some(expected) = case.get("loss") {
            assert_close(&found["loss"], expected, self.tolerance, &what);
        }
    }

    fn check_generation(&self, project: &Project, case: &Value) {
        let arguments = ["generate", "--prompt", text(case, "prompt"), "--max-new-tokens", "16"];
        let found = self.run(project, &arguments, &strings(&case["flags"]));
        assert_eq!(found["token_ids"], case["token_ids"], "{}", case["name"]);
    }

    fn check_training(&self, project: &Project, case: &Value) {
        let out = project.path("out").display().to_string();
        self.run(project, &["train", text(case, "config"), "--run-dir", &out], &[]);
        let rows = project.rows("out", "loss");
        let expected = case["steps"].as_array().unwrap();
        assert_eq!(rows.len(), expected.len(), "{}", case["name"]);

        let tolerances =
            [("step", 0.0), ("loss", self.tolerance), ("grad_norm", 10.0 * self.tolerance), ("learning_rate", 1e-6)];
        for (row, expected) in rows.iter().zip(expected) {
            for (key, tolerance) in tolerances {
                let what = format!("{key} at step {} of {}", row["step"], case["name"]);
                assert_close(&row[key], &expected[key], tolerance, &what);
            }
        }

        self.check_loss(project, case, &["--model", text(case, "model"), "--adapter", &format!("a={out}/adapter")]);
    }

    fn check_export(&self, project: &Project, case: &Value) {
        let format = text(case, "format");
        let name = if format == "gguf-adapter" { "out.gguf" } else { "out" };
        let out = project.path(name).display().to_string();
        let flags = strings(&case["flags"]);
        self.run(project, &["export", "--format", format, "--dtype", "f32", "--out", &out], &flags);

        if format == "merged" {
            self.check_loss(project, case, &["--model", &out]);
        } else {
            self.check_loss(project, case, &[flags[0], flags[1], "--adapter", &out]);
        }
    }

    /// Compares the row that `check` shows with the case's, in which what is trained is between ⟦ and ⟧.
    fn check_shown_row(&self, project: &Project, case: &Value) {
        let report = self.run(project, &["check", text(case, "config")], &[]);
        let mut shown = String::new();
        for span in report["row"].as_array().unwrap() {
            if span["trained"] == true {
                shown += &format!("⟦{}⟧", text(span, "text"));
            } else {
                shown += text(span, "text");
            }
        }
        assert_eq!(shown.trim_end_matches('\n'), case["row"], "{}", case["name"]);
    }

    /// Checks that `check` warns of the case's cause, or refuses and names it.
    fn check_told_cause(&self, project: &Project, case: &Value) {
        let output = self.command(project, &["check", text(case, "config"), "--json"]).output().unwrap();
        let said = match serde_json::from_slice::<Value>(&output.stdout) {
            Ok(report) if output.status.success() => strings(&report["warnings"]).join(" "),
            _ => stderr(&output),
        };

        let cause = Regex::new(&format!("(?i){}", text(case, "cause"))).unwrap();
        let is_expected_status = case["status"].as_array().unwrap().contains(&output.status.code().into());
        assert!(is_expected_status && cause.is_match(&said).unwrap(), "{}: {said}", case["name"]);
    }

    /// Runs one case, whose `kind` is eval, generate, train, shows, tells or export.
    fn check(&self, case: &Value) {
        let project = Project::empty();
        match text(case, "kind") {
            "eval" => self.check_loss(&project, case, &strings(&case["flags"])),
            "generate" => self.check_generation(&project, case),
            "train" => self.check_training(&project, case),
            "shows" => self.check_shown_row(&project, case),
            "tells" => self.check_told_cause(&project, case),
            _ => self.check_export(&project, case),
        }
    }

    /// Runs each case whose name `is_chosen`, and asserts that there are at least `min_cases` of them.
    pub fn check_some(&self, is_chosen: impl Fn(&str) -> bool, min_cases: usize) {
        let bytes = std::fs::read(self.cases.folder() + "/cases.json").unwrap();
        let cases: Vec<Value> = serde_json::from_slice(&bytes).unwrap();
        let cases: Vec<_> = cases.iter().filter(|case| is_chosen(case["name"].as_str().unwrap())).collect();
        assert!(cases.len() >= min_cases);
        for case in cases {
            self.check(case);
        }
    }

    pub fn check_all(&self) {
        self.check_some(|_| true, self.cases.count);
    }

    /// Checks that training in bf16 and in fp16 stays within the tolerances that the manual states.
    pub fn check_sixteen_bits(variables: &[(&str, &str)]) {
        // A rounding can send a token to another expert, which changes its row's loss by a step.
        for (cases, count, [bf16, fp16]) in [(OPTIONS, 12, [2e-2, 3e-3]), (FAMILIES, 20, [6e-2, 1.5e-2])] {
            for (flags, tolerance) in [("--set bf16=true", bf16), ("--set fp16=true", fp16)] {
                Checker { cases, variables, flags, tolerance }.check_some(is_run_in_sixteen_bits, count);
            }
        }
    }
}

#[test]
fn the_cpu_backend_gives_the_reference_numbers() {
    for cases in [OPTIONS, FAMILIES, OBJECTIVES, TEACHERS] {
        Checker { cases, variables: &[], flags: "", tolerance: 1e-4 }.check_all();
    }
}

#[test]
fn other_tools_inputs_are_read_as_the_reference_has_them() {
    Checker { cases: INPUTS, variables: &[], flags: "", tolerance: 1e-4 }.check_all();
}

#[test]
fn the_composed_backend_gives_the_reference_numbers() {
    for cases in [OPTIONS, FAMILIES, OBJECTIVES, TEACHERS] {
        Checker { cases, variables: &COMPOSED, flags: "", tolerance: 1e-4 }.check_all();
    }
}

#[test]
fn sixteen_bit_training_stays_near_the_reference_numbers() {
    Checker::check_sixteen_bits(&COMPOSED);
}
