//! Compares the binary's losses, gradient norms and generated tokens with those of transformers and PEFT.
//!
//! The expected numbers, for tiny models, are in each cases.json under tests/reference, which make.py and
//! the other generators there write.

use std::process::Command;

use serde_json::Value;

use crate::support::*;

/// Makes a CPU run the composed backend, in the precision that is asked for.
const COMPOSED: [(&str, &str); 1] = [("LORADECK_KERNELS", "portable")];

/// A folder of cases under tests/reference, and how many it has.
#[derive(Clone, Copy)]
pub struct Cases(&'static str, usize);

/// The older families, and every option of training, mixing and export.
pub const OPTIONS: Cases = Cases("cases", 87);
/// The hybrid and sparse families, and quantised checkpoints.
pub const FAMILIES: Cases = Cases("families", 148);
/// DPO, ORPO and SimPO, whose numbers are TRL's, and trained embeddings.
pub const OBJECTIVES: Cases = Cases("objectives", 17);

impl Cases {
    fn folder(self) -> String {
        format!("{ROOT}/tests/reference/{}", self.0)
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

impl Checker<'_> {
    fn command(&self, project: &Project, arguments: &[&str]) -> Command {
        let mut command = project.command("");
        command.args(arguments).current_dir(self.cases.folder());
        command.envs(self.variables.iter().copied()).args(self.flags.split_whitespace());
        command
    }

    /// Runs `eval` with `flags`, and compares the mean loss and each row's loss with those of the case.
    fn check_loss(&self, project: &Project, case: &Value, flags: &[&str]) {
        let found =
            json_of(&mut self.command(project, &[&["eval", "--data", case["data"].as_str().unwrap()], flags].concat()));
        let [rows, expected] = [&found, case].map(|scores| scores["row_losses"].as_array().unwrap());
        assert_eq!((&found["tokens"], rows.len()), (&case["tokens"], expected.len()), "{}", case["name"]);
        for (found, expected) in rows.iter().zip(expected).chain([(&found["loss"], &case["loss"])]) {
            assert_close(found, expected, self.tolerance, &format!("a loss of {}", case["name"]));
        }
    }

    /// Runs one case, whose `kind` is eval, generate, train or export.
    fn check(&self, case: &Value) {
        let project = Project::empty();
        let text = |key: &str| case[key].as_str().unwrap();
        let out = project.path(if case["format"] == "gguf-adapter" { "out.gguf" } else { "out" }).display().to_string();
        let run = |arguments: &[&str]| json_of(&mut self.command(&project, arguments));
        match text("kind") {
            "eval" => self.check_loss(&project, case, &strings(&case["flags"])),
            "generate" => {
                let found = run(&[
                    &["generate", "--prompt", text("prompt"), "--max-new-tokens", "16"],
                    &strings(&case["flags"])[..],
                ]
                .concat());
                assert_eq!(found["token_ids"], case["token_ids"], "{}", case["name"]);
            }
            "train" => {
                run(&["train", text("config"), "--run-dir", &out]);
                let rows = project.rows("out", "loss");
                let expected = case["steps"].as_array().unwrap();
                assert_eq!(rows.len(), expected.len(), "{}", case["name"]);
                for (row, expected) in rows.iter().zip(expected) {
                    for (key, tolerance) in [
                        ("step", 0.0),
                        ("loss", self.tolerance),
                        ("grad_norm", 10.0 * self.tolerance),
                        ("learning_rate", 1e-6),
                    ] {
                        assert_close(
                            &row[key],
                            &expected[key],
                            tolerance,
                            &format!("{key} at step {} of {}", row["step"], case["name"]),
                        );
                    }
                }
                self.check_loss(&project, case, &["--model", text("model"), "--adapter", &format!("a={out}/adapter")]);
            }
            _ => {
                let flags = strings(&case["flags"]);
                run(&[&["export", "--format", text("format"), "--dtype", "f32", "--out", &out], &flags[..]].concat());
                let export_flags = if case["format"] == "merged" {
                    vec!["--model", &out]
                } else {
                    vec![flags[0], flags[1], "--adapter", &out]
                };
                self.check_loss(&project, case, &export_flags);
            }
        }
    }

    /// Runs each case whose name `is_chosen`, and asserts that there are at least `min_cases` of them.
    pub fn check_some(&self, is_chosen: impl Fn(&str) -> bool, min_cases: usize) {
        let cases: Vec<Value> =
            serde_json::from_slice(&std::fs::read(self.cases.folder() + "/cases.json").unwrap()).unwrap();
        let cases: Vec<_> = cases.iter().filter(|case| is_chosen(case["name"].as_str().unwrap())).collect();
        assert!(cases.len() >= min_cases);
        for case in cases {
            self.check(case);
        }
    }

    pub fn check_all(&self) {
        self.check_some(|_| true, self.cases.1);
    }

    /// Checks that training in bf16 and in fp16 stays within the tolerances that the manual states.
    pub fn check_sixteen_bits(variables: &[(&str, &str)]) {
        let is_chosen = |name: &str| {
            name.ends_with("/train")
                || [
                    "variants/dora",
                    "variants/allbias",
                    "kinds/together",
                    "trainer/checkpointing",
                    "gptoss/train-experts",
                ]
                .contains(&name)
        };
        // A rounding can send a token to another expert, which changes its row's loss by a step.
        for (cases, count, [bf16, fp16]) in [(OPTIONS, 12, [2e-2, 3e-3]), (FAMILIES, 20, [6e-2, 1.5e-2])] {
            Checker { cases, variables, flags: "--set bf16=true", tolerance: bf16 }.check_some(is_chosen, count);
            Checker { cases, variables, flags: "--set fp16=true", tolerance: fp16 }.check_some(is_chosen, count);
        }
    }
}

#[test]
fn the_cpu_backend_gives_the_reference_numbers() {
    for cases in [OPTIONS, FAMILIES, OBJECTIVES] {
        Checker { cases, variables: &[], flags: "", tolerance: 1e-4 }.check_all();
    }
}

#[test]
fn the_composed_backend_gives_the_reference_numbers() {
    for cases in [OPTIONS, FAMILIES, OBJECTIVES] {
        Checker { cases, variables: &COMPOSED, flags: "", tolerance: 1e-4 }.check_all();
    }
}

#[test]
fn sixteen_bit_training_stays_near_the_reference_numbers() {
    Checker::check_sixteen_bits(&COMPOSED);
}
