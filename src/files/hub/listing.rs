//! What the hub says of one revision of a data set: its commit, its files, and the settings on its card.

use std::{
    collections::HashSet,
    io::{BufReader, Read},
    path::PathBuf,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{
    http::{self, Answer, IfUnanswered, Method, network_error},
    repo::{HubRepo, is_commit},
    settings,
};
use crate::{
    error::{Error, Result, bail, input_error},
    files::{
        atomic::write_json,
        read::{read_json, read_text},
    },
    report::{ProgressReport, Reporter},
    text::quote,
};

/// The most bytes of one answer, or of a card, that are read.
const MAX_BYTES: u64 = 1 << 28;
/// The hub's summary of a revision names at most this many files.
const MAX_SIBLINGS: usize = 100_000;

const README: &str = "README.md";
/// A file whose settings replace those at the top of the README.
const SETTINGS_FILE: &str = ".huggingface.yaml";

#[derive(Serialize, Deserialize)]
pub struct Listing {
    pub commit: String,
    /// The paths of all its files, sorted.
    pub files: Vec<String>,
    /// The YAML at the top of its README.
    pub card: Value,
}

/// The hub's summary of a revision.
#[derive(Deserialize)]
pub(super) struct Summary {
    pub sha: String,
    siblings: Option<Vec<Sibling>>,
    #[serde(default, rename = "cardData")]
    card: Value,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

/// A file or a folder on a page of the whole list.
#[derive(Deserialize)]
struct TreeEntry {
    #[serde(rename = "type")]
    kind: String,
    path: String,
}

pub(super) fn parse_body<T: DeserializeOwned>(answer: Answer) -> Result<T> {
    let body = answer.response.into_body().into_reader();
    serde_json::from_reader(BufReader::new(body.take(MAX_BYTES))).map_err(|_| unreadable_answer())
}

fn unreadable_answer() -> Error {
    network_error("its list of files cannot be read, so HF_ENDPOINT or a proxy may be wrong")
}

impl HubRepo {
    /// What a data set's repository holds. The answer is kept in the cache.
    pub fn listing(&self, reporter: &dyn Reporter) -> Result<Listing> {
        if let Some(commit) = self.commit()
            && let Ok(listing) = read_json(&self.listing_path(&commit))
        {
            return Ok(listing);
        }
        if settings::is_offline() {
            let id = quote(self.id());
            bail!("{id} is not a local file or folder, nor a data set in the cache, and HF_HUB_OFFLINE is set");
        }

        let Summary { sha: commit, siblings, card } = self.request_summary(reporter)?;
        if !is_commit(&commit) {
            return Err(unreadable_answer());
        }
        // A branch may move, so only the first commit that is learnt for it is kept and written to the cache.
        let is_first_answer = self.commit.set(commit.clone()).is_ok();
        if is_first_answer {
            self.write_ref(&commit)?;
        }

        let mut files = match (self.request_tree(reporter)?, siblings) {
            (Some(files), _) => files,
            // A mirror may serve only the summary, whose `siblings` are the files. A list at the limit may be cut off.
            (None, Some(siblings)) if siblings.len() < MAX_SIBLINGS => {
                siblings.into_iter().map(|sibling| sibling.rfilename).collect()
            }
            (None, _) => return Err(unreadable_answer()),
        };
        files.sort();

        let card = self.complete_card(card, &files, reporter)?;
        let listing = Listing { commit, files, card };
        write_json(&self.listing_path(&listing.commit), &listing)?;
        Ok(listing)
    }

    fn listing_path(&self, commit: &str) -> PathBuf {
        self.folder.join(".listings").join(format!("{commit}.json"))
    }

    pub(super) fn api_url(&self, route: &str, revision: &str) -> String {
        format!("{}/api/datasets/{}/{route}/{revision}", settings::endpoint(), self.id())
    }

    /// Says why the hub was asked for a data set, since its name may be a mistyped path.
    pub(super) fn explain_lookup(&self, error: Error) -> Error {
        error.note(format_args!(
            "{} was looked for on the hub, since it is not a local file or folder.",
            quote(self.id())
        ))
    }

    fn request_summary(&self, reporter: &dyn Reporter) -> Result<Summary> {
        let url = self.api_url("revision", &self.revision_in_url());
        let answer = http::request(&url, Method::Get { from: 0 }, IfUnanswered::Retry, reporter)
            .map_err(|error| self.explain_lookup(error))?;
        match answer.status() {
            200 => parse_body(answer),
            401 | 403 | 404 => Err(self.refusal(answer.header("x-error-code").as_deref())),
            status => Err(network_error(format_args!("it answered {status} for {}", self.id()))),
        }
    }

    /// All the files, which the hub lists in pages, or `None` if it has no such list.
    fn request_tree(&self, reporter: &dyn Reporter) -> Result<Option<Vec<String>>> {
        let mut url = format!("{}?recursive=true&expand=false", self.api_url("tree", &self.revision_in_url()));
        let mut visited = HashSet::new();
        let mut files = Vec::new();

        // A page that leads back to an earlier one would be followed for ever.
        while visited.insert(url.clone()) {
            let unknown_total = 0;
            reporter.progress(ProgressReport::count(&format!("listing {}", self.id()), files.len(), unknown_total))?;
            let is_first_page = visited.len() == 1;
            let answer = http::request(&url, Method::Get { from: 0 }, IfUnanswered::Retry, reporter)?;
            match answer.status() {
                200 => {}
                404 if is_first_page => return Ok(None),
                401 | 403 => return Err(self.refusal(answer.header("x-error-code").as_deref())),
                status => {
                    return Err(network_error(format_args!("it answered {status} for the files of {}", self.id())));
                }
            }

            let next_page = answer.next_page(&url);
            for entry in parse_body::<Vec<TreeEntry>>(answer)? {
                if entry.kind == "file" {
                    files.push(entry.path);
                }
            }
            match next_page {
                Some(next) => url = next,
                None => return Ok(Some(files)),
            }
        }
        Err(unreadable_answer())
    }

    /// The card's settings. The summary has those of the README, unless it comes from a mirror that leaves them out.
    fn complete_card(&self, mut card: Value, files: &[String], reporter: &dyn Reporter) -> Result<Value> {
        let has_file = |name: &str| files.iter().any(|file| file == name);
        if card.is_null() && has_file(README) {
            let text = self.fetch_text(README, reporter)?;
            card = self.parse_yaml(README, &front_matter(&text))?;
        }

        if has_file(SETTINGS_FILE) {
            let text = self.fetch_text(SETTINGS_FILE, reporter)?;
            if let Value::Object(settings) = self.parse_yaml(SETTINGS_FILE, &text)? {
                let mut merged = card.as_object().cloned().unwrap_or_default();
                merged.extend(settings);
                card = merged.into();
            }
        }
        Ok(card)
    }

    fn fetch_text(&self, file: &str, reporter: &dyn Reporter) -> Result<String> {
        let path = self.fetch(file, reporter)?.ok_or_else(|| self.missing(file))?;
        read_text(&path, MAX_BYTES)
    }

    fn parse_yaml(&self, file: &str, text: &str) -> Result<Value> {
        serde_yaml::from_str(text).map_err(|error| input_error!("the YAML in {file} of {}: {error}", quote(self.id())))
    }
}

/// The lines between the two `---` with which a README may begin.
fn front_matter(readme: &str) -> String {
    let lines: Vec<_> = readme.trim_start().lines().collect();
    let ["---", rest @ ..] = &lines[..] else { return String::new() };
    let length = rest.iter().position(|line| line.trim_end() == "---").unwrap_or(0);
    rest[..length].join("\n")
}
