//! Tests of data-parallel training over MPI, where a rank is one process. With the `mpi` feature they need `mpirun`.

use crate::support::*;

#[cfg(not(feature = "mpi"))]
#[test]
fn a_build_without_mpi_refuses_to_train_several_copies() {
    let project = Project::new("");
    let output = project.command("train").env("OMPI_COMM_WORLD_SIZE", "2").output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(stderr(&output).contains("this build has no MPI"));
    assert!(!project.path("runs").exists());
}

#[cfg(feature = "mpi")]
pub mod with_mpi {
    use std::process::{Child, Command, Stdio};

    use super::*;

    /// 20 rows in batches of 3 end each epoch with a batch of 2, in which one of three ranks gets no row.
    const CONFIG: &str = "lora: {r: 4, dropout: 0.2}\nlearning_rate: 0.003\ntrain_batch_size: 3\n\
                          val_rows: 5\neval_steps: 7\nsave_steps: 2";

    /// A command that runs the binary in `ranks` processes on this machine.
    pub fn mpirun(project: &Project, ranks: usize, words: &str) -> Command {
        let mut command = Command::new("mpirun");
        command.arg("--oversubscribe");
        // Shared memory only, so that no rank opens a port beyond this machine.
        command.args(["--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"]);
        command.args(["-n", &ranks.to_string(), BINARY]);
        command.args(words.split_whitespace());

        command.current_dir(project.path("")).stdin(Stdio::null());
        command.envs(PROCESSOR).env("CUDA_VISIBLE_DEVICES", "");
        for name in ["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "OMPI_MCA_mpi_yield_when_idle"] {
            command.env(name, "1");
        }
        command
    }

    #[track_caller]
    fn assert_same_numbers(project: &Project, a: &str, b: &str) {
        for key in ["loss", "grad_norm", "eval_loss"] {
            let a = project.rows(a, key);
            let b = project.rows(b, key);
            assert!(a.len() == b.len() && a.len() > 1);
            for (a, b) in a.iter().zip(&b) {
                assert_close(&a[key], &b[key], 1e-4, &format!("{key} at step {}", a["step"]));
            }
        }
    }

    #[test]
    fn each_objective_gives_the_same_numbers_in_two_processes() {
        use crate::{objectives, teachers};
        for (project, keys) in [
            (objectives::project(&objectives::dpo()), ["loss", "grad_norm", "eval_loss"]),
            (objectives::project(objectives::GRPO), ["reward", "grad_norm", "eval_reward"]),
            (teachers::project(teachers::SLIDER), ["loss", "grad_norm", "eval_loss"]),
            (teachers::project(teachers::KEEP), ["loss", "grad_norm", "eval_loss"]),
        ] {
            project.json("train --run-dir 1");
            json_of(&mut mpirun(&project, 2, "train --run-dir 2"));
            for key in keys {
                let one = project.rows("1", key);
                let two = project.rows("2", key);
                assert!(one.len() == two.len() && one.len() > 1);
                for (one, two) in one.iter().zip(&two) {
                    assert_close(&one[key], &two[key], 1e-3, key);
                }
            }
        }
    }

    #[test]
    fn two_and_three_processes_give_the_same_numbers_as_one() {
        let project = Project::new(CONFIG);
        project.json("train --run-dir 1");
        for ranks in [2, 3] {
            json_of(&mut mpirun(&project, ranks, &format!("train --run-dir {ranks}")));
            assert_same_numbers(&project, &ranks.to_string(), "1");
        }

        let singly = "train --run-dir singly --set train_batch_size=1 --set gradient_accumulation_steps=3";
        json_of(&mut mpirun(&project, 2, singly));
        assert_same_numbers(&project, "singly", "1");
    }

    #[test]
    fn processes_that_use_other_experts_give_the_same_numbers_as_one() {
        let project = Project::new(CONFIG);
        let train =
            format!("train --model {} --set lora.target_parameters=[gate_up_proj,down_proj]", family("qwen3moe"));
        project.json(&format!("{train} --run-dir 1"));
        json_of(&mut mpirun(&project, 3, &format!("{train} --run-dir 3")));
        assert_same_numbers(&project, "3", "1");
    }

    fn spawn_on_two_ranks(project: &Project, words: &str) -> Child {
        mpirun(project, 2, words).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
    }

    /// Resumes `run`, and waits until it has taken five more steps.
    fn resume_on_two_ranks(project: &Project) -> Child {
        let step = project.record("run")["step"].as_u64().unwrap();
        let job = spawn_on_two_ranks(project, "resume run");
        project.await_step("run", step + 5);
        job
    }

    /// The process ids of a job's ranks. The one that `run` records as its worker comes last.
    fn rank_pids(project: &Project, job: &Child, run: &str) -> Vec<u32> {
        let found = Command::new("pgrep").args(["-P", &job.id().to_string()]).output().unwrap().stdout;
        let mut ranks: Vec<u32> = String::from_utf8(found).unwrap().lines().flat_map(str::parse).collect();
        ranks.sort_by_key(|pid| project.record(run)["worker"]["pid"] == *pid);
        ranks
    }

    #[test]
    fn a_run_resumes_with_another_process_count_after_a_stop_or_a_killed_process() {
        let project = Project::new(&format!("{CONFIG}\nmax_steps: 90").replace("0.003", "0.0005"));
        project.json("train --run-dir whole");
        let mut job = spawn_on_two_ranks(&project, "train --run-dir run");
        project.await_step("run", 3);
        assert_eq!(project.json("stop run")["status"], "stopped");
        assert!(job.wait().unwrap().success());

        // A scheduler such as Slurm sends SIGTERM to every process.
        let mut job = resume_on_two_ranks(&project);
        for pid in rank_pids(&project, &job, "run") {
            signal(pid, "TERM");
        }
        job.wait().unwrap();
        assert_eq!(project.record("run")["status"], "stopped");

        let mut job = resume_on_two_ranks(&project);
        signal(rank_pids(&project, &job, "run")[0], "KILL");
        assert!(!until("the job's end", || job.try_wait().unwrap()).success());

        project.json("resume run");
        assert_same_numbers(&project, "run", "whole");
    }

    #[test]
    fn a_killed_process_or_a_signalled_mpirun_loses_no_finished_step() {
        let project = Project::new("max_steps: 1000000\nval_rows: 0\nsave_steps: null");
        for run in ["killed", "signalled"] {
            let mut command = mpirun(&project, 2, &format!("train --run-dir {run}"));
            let mut job = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
            project.await_step(run, 3);
            match run {
                "killed" => signal(rank_pids(&project, &job, run)[0], "KILL"),
                _ => signal(job.id(), "TERM"),
            }
            assert!(!until("the job's end", || job.try_wait().unwrap()).success());

            let last_step = project.rows(run, "loss").pop().unwrap()["step"].clone();
            assert_eq!(project.record(run)["step"], last_step, "{run}");
            assert!(project.path(&format!("{run}/checkpoint-{last_step}")).exists(), "{run}");
        }
    }

    /// The model is found in each rank's own folder, and in the second's, a token of step 3's prompt is not a number.
    #[test]
    fn a_failure_of_another_rank_saves_the_run() {
        let project = Project::empty();
        let rows = ["a", "a", "~", "a"].map(|prompt| serde_json::json!({"prompt": prompt}));
        project.write("rows.jsonl", json_lines(rows));
        project.write(
            "train.yaml",
            "base_model: /proc/self/cwd/model\ndata_dir: rows.jsonl\nobjective: grpo\nrewards: [length]\n\
             num_generations: 2\ntrain_batch_size: 2\nmax_completion_length: 1\nval_rows: 0\nshuffle: false",
        );
        copy_tree(case("models/qwen3"), project.path("model"));
        std::fs::create_dir(project.path("second")).unwrap();
        copy_tree(case("models/qwen3"), project.path("second/model"));
        let tokenizer: serde_json::Value = serde_json::from_str(&project.read("model/tokenizer.json")).unwrap();
        project.edit_rows("second/model", "model.embed_tokens.weight", |row, values| {
            if tokenizer["model"]["vocab"]["~"] == row {
                values.fill(f32::NAN);
            }
        });

        let mut job = mpirun(&project, 1, "train --run-dir run");
        job.args([":", "-n", "1", "--wdir"]).arg(project.path("second")).args([BINARY, "train"]);
        let output = job.output().unwrap();
        let printed = stderr(&output);
        assert!(!output.status.success() && printed.contains("MPI rank 1: a reply could not be sampled"), "{printed}");

        let record = project.record("run");
        assert_eq!(record["status"], "failed");
        assert_eq!(record["step"], 2);
        assert_eq!(project.json("resume run")["status"], "finished");
    }

    #[test]
    fn a_bad_row_ends_every_rank_with_its_message() {
        let project = Project::new(CONFIG);
        project.write("data/train.jsonl", "{\"prompt\": \"a\"}\n");
        let output = mpirun(&project, 2, "train").output().unwrap();
        let printed = stderr(&output);
        assert_eq!(output.status.code(), Some(2), "{printed}");
        assert!(printed.contains("data/train.jsonl:1:"), "{printed}");
    }
}
