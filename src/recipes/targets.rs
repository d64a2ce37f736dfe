//! Finds the modules that a recipe's targets reach in its model, by the rules of the tool and of its version of PEFT.
//!
//! A name that matches nothing is passed over there, and is an error here. And in Qwen3's sparse models, whose experts
//! were once linear layers, PEFT takes those layers' names for the experts' weights.

use fancy_regex::Regex;
use indexmap::IndexSet;
use serde_json::json;

use super::{import::Import, loaded::Loaded, section::Given};
use crate::{
    adapter::{BaseModule, BaseModules},
    config::{Lora, TargetModules, Tool},
    error::{Result, input_error},
    text::list,
};

pub const ALL_LINEAR: &str = "all-linear";

/// The names of the linear layers that an expert once had, each with the weight that now holds it for all experts.
const FORMER_LAYERS: [(&str, &str); 3] =
    [("gate_proj", FUSED_WEIGHT), ("up_proj", FUSED_WEIGHT), ("down_proj", "down_proj")];
const FUSED_WEIGHT: &str = "gate_up_proj";
const FORMER_ROUTER: &str = "gate";

/// What a recipe says of its targets besides `lora.target_modules`, which has been set.
pub struct Targets {
    /// The key that names them.
    pub given: Given,
    /// The names that it lists on top of `all-linear`.
    pub besides_linear: Vec<String>,
}

/// The values of `target_modules` and of `target_parameters`.
struct Reached {
    modules: IndexSet<String>,
    parameters: IndexSet<String>,
}

impl Targets {
    pub fn of(given: Given) -> Self {
        Self { given, besides_linear: Vec::new() }
    }

    /// Corrects the `lora` settings where they would reach other modules here than in the tool.
    pub fn fit(&self, import: &mut Import, loaded: &Loaded) -> Result<()> {
        let config = &loaded.experiment.train;
        // An initial adapter brings its own targets.
        if config.init_adapter.is_some() {
            return Ok(());
        }
        let lora = &config.lora;
        let base = &loaded.model.base_modules;
        let has_former_layers = loaded.config.model_type == "qwen3_moe";
        // LLaMA-Factory requires a version of PEFT that does not map those layers' names to the experts' weights.
        let maps_former_layers = has_former_layers && import.tool() != Tool::LlamaFactory;

        let mut reached =
            Reached { modules: IndexSet::new(), parameters: lora.target_parameters.iter().cloned().collect() };
        match &lora.target_modules {
            TargetModules::Names(names) => reached.modules.extend(names.iter().cloned()),
            TargetModules::Pattern(pattern) if pattern == ALL_LINEAR => {
                reached.add_linear_layers(base, import.tool(), maps_former_layers);
                reached.modules.extend(self.besides_linear.iter().cloned());
            }
            TargetModules::Pattern(pattern) if maps_former_layers => reached.modules = leaves_matching(pattern, base),
            // Any other regular expression reaches the same modules here as there.
            TargetModules::Pattern(_) => return Ok(()),
        }

        if maps_former_layers {
            self.map_former_layers(import, &mut reached, base, lora)?;
        } else if has_former_layers && (is_all_linear(lora) || reached.modules.iter().any(|name| is_former_layer(name)))
        {
            let what_happens =
                "the experts and routers get no LoRA, as with transformers 5; with version 4 each has one";
            import.not_supported(&self.given, what_happens);
        }
        self.set(import, reached, base, lora);
        Ok(())
    }

    /// Moves the names of the experts' former layers, and of their router, to the parameters that hold them now.
    fn map_former_layers(
        &self,
        import: &mut Import,
        reached: &mut Reached,
        base: &BaseModules,
        lora: &Lora,
    ) -> Result<()> {
        // Axolotl's version of PEFT looks only at a name's last part, and no longer finds the dense layers by it.
        let has_older_peft = import.tool() == Tool::Axolotl;

        // These are those of `gate_proj` and `up_proj` that have been named.
        let mut fused_halves = IndexSet::new();
        for name in reached.modules.clone() {
            let leaf = leaf_of(&name);
            let parents = if has_older_peft { "" } else { &name[..name.len() - leaf.len()] };
            if leaf == FORMER_ROUTER {
                reached.parameters.insert(format!("{parents}{leaf}.weight"));
                reached.modules.shift_remove(&name);
            }

            let Some(&(former, weight)) = FORMER_LAYERS.iter().find(|(former, _)| *former == leaf) else { continue };
            if !base.experts().any(|module| module.matches_name(&format!("{parents}{weight}"))) {
                continue;
            }
            // A bare `down_proj` is also the name of a dense layer, so the prefix says that the experts' is meant.
            let parents = if parents.is_empty() { "experts." } else { parents };
            reached.parameters.insert(format!("{parents}{weight}"));

            if weight == FUSED_WEIGHT {
                fused_halves.insert(former);
            }
            // A name that also matches a dense layer stays among the modules, except in the older PEFT.
            if has_older_peft || !names_a_module(&name, base) {
                reached.modules.shift_remove(&name);
            }
        }

        match fused_halves.len() {
            0 => Ok(()),
            1 => Err(input_error!(
                "this model's experts hold gate_proj and up_proj as one, so PEFT takes both or neither"
            )
            .at_key(&self.given.key)),
            _ => {
                // The two LoRAs become one of twice the rank, with the same scale.
                let mut ranks = json!(lora.rank_pattern);
                let mut alphas = json!(lora.alpha_pattern);
                ranks[FUSED_WEIGHT] = lora.r.get().saturating_mul(2).into();
                alphas[FUSED_WEIGHT] = (2.0 * lora.alpha).into();
                import.set(&self.given, "lora.rank_pattern", ranks);
                import.set(&self.given, "lora.alpha_pattern", alphas);
                Ok(())
            }
        }
    }

    /// Sets the keys that differ from what is `reached`.
    fn set(&self, import: &mut Import, reached: Reached, base: &BaseModules, lora: &Lora) {
        let (names, unmatched): (Vec<_>, Vec<_>) =
            reached.modules.into_iter().partition(|name| names_a_module(name, base));
        // With no target at all PEFT fails, and `check` lists the choices.
        if names.is_empty() && reached.parameters.is_empty() {
            return;
        }
        if !unmatched.is_empty() {
            import.carried(&self.given, format!("without {}, which the model lacks", list(unmatched)));
        }

        let is_unchanged = match &lora.target_modules {
            TargetModules::Names(given) => *given == names,
            TargetModules::Pattern(_) => is_all_linear(lora) && names.iter().eq(&plain_linear_leaves(base)),
        };
        if !is_unchanged {
            import.set(&self.given, "lora.target_modules", names);
        }
        // They began as the recipe's, and are only ever added to.
        if reached.parameters.len() > lora.target_parameters.len() {
            let parameters: Vec<_> = reached.parameters.into_iter().collect();
            import.set(&self.given, "lora.target_parameters", parameters);
        }
    }
}

impl Reached {
    /// Adds what the tool means by all linear layers.
    fn add_linear_layers(&mut self, base: &BaseModules, tool: Tool, maps_former_layers: bool) {
        self.modules.extend(plain_linear_leaves(base));

        for router in base.linears().filter(|module| module.is_router) {
            if router.matches_name("router.proj") {
                // Gemma 4's router is a linear layer in transformers.
                self.modules.insert("router.proj".into());
            } else if tool == Tool::LlamaFactory && router.matches_name("block_sparse_moe.router") {
                // So is Granite's, in the versions that LLaMA-Factory requires.
                self.parameters.insert("router.weight".into());
            }
        }

        // TRL leaves `all-linear` to PEFT, while Axolotl looks for the linear layers itself.
        if maps_former_layers && tool == Tool::Trl {
            self.modules.insert(FORMER_ROUTER.into());
            self.modules.extend(FORMER_LAYERS.map(|(former, _)| former.to_owned()));
        }
    }
}

fn is_all_linear(lora: &Lora) -> bool {
    matches!(&lora.target_modules, TargetModules::Pattern(pattern) if pattern == ALL_LINEAR)
}

fn leaf_of(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

fn is_former_layer(name: &str) -> bool {
    leaf_of(name) == FORMER_ROUTER || FORMER_LAYERS.iter().any(|(former, _)| *former == leaf_of(name))
}

fn names_a_module(name: &str, base: &BaseModules) -> bool {
    base.linears().chain(base.embedding()).any(|module| module.matches_name(name))
}

/// The last parts of the paths that `all-linear` picks here.
fn plain_linear_leaves(base: &BaseModules) -> IndexSet<String> {
    let plain = base.linears().filter(|module| !module.is_head && !module.is_router);
    plain.map(BaseModule::leaf).map(String::from).collect()
}

/// The last parts of the paths that a regular expression matches, among them those of the experts' former layers.
fn leaves_matching(pattern: &str, base: &BaseModules) -> IndexSet<String> {
    // `check` reports a pattern that is not valid.
    let Ok(regex) = Regex::new(&format!("^(?:{pattern})$")) else { return IndexSet::new() };

    let mut paths: Vec<_> = base.linears().map(|module| module.path.to_string()).collect();
    for experts in base.experts() {
        let parents = experts.path.trim_end_matches(experts.leaf());
        paths.extend(FORMER_LAYERS.map(|(former, _)| format!("{parents}{former}")));
    }

    paths.retain(|path| regex.is_match(path).unwrap_or(false));
    paths.iter().map(|path| leaf_of(path).to_owned()).collect()
}
