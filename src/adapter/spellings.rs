//! Lists the ways in which a module's path is spelled in a multimodal model, and recognises its other towers' paths.
//!
//! A path depends on the class that transformers has loaded a model with, and on the version that has saved it.

/// What the paths in the text tower may begin with. `model.` is last, since it is the start of the first.
const TEXT_PREFIXES: [&str; 3] = ["model.language_model.", "language_model.model.", "model."];
/// The modules beside the text tower. `mtp` predicts further tokens for speculative decoding.
const OTHER_TOWERS: [&str; 8] = [
    "visual",
    "vision_tower",
    "vision_embedder",
    "audio_tower",
    "multi_modal_projector",
    "embed_vision",
    "embed_audio",
    "mtp",
];

/// A path as it is, and then as transformers' other model classes spell it.
pub fn spellings(path: &str) -> Vec<String> {
    let mut all = vec![path.to_owned()];
    if let Some(rest) = TEXT_PREFIXES.iter().find_map(|prefix| path.strip_prefix(prefix)) {
        for prefix in TEXT_PREFIXES {
            let spelling = format!("{prefix}{rest}");
            if spelling != path {
                all.push(spelling);
            }
        }
    } else if path.starts_with("lm_head") {
        // The head is outside those prefixes. It is spelled `lm_head` or `language_model.lm_head`.
        all.push(format!("language_model.{path}"));
    } else if let Some(rest) = path.strip_prefix("language_model.") {
        all.push(rest.to_owned());
    }
    all
}

/// Whether a tensor of a model or of an adapter belongs to another tower.
pub fn is_in_another_tower(name: &str) -> bool {
    let outermost = name.split('.').find(|part| !["base_model", "model"].contains(part));
    outermost.is_some_and(|module| OTHER_TOWERS.contains(&module))
}
