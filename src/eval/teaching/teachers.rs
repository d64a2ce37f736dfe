//! Opens an experiment's teachers. One on the student's base shares its weights, and any other model is loaded once,
//! however many sources it teaches.

use std::sync::Arc;

use candle_core::Device;
use indexmap::IndexMap;

use crate::{
    adapter::{
        Adapter, Registry, Scales,
        file::{AdapterFiles, Purpose},
    },
    config::{Mix, Quantize, Teacher, TrainConfig},
    error::{Result, bail, input_error},
    infer::Runner,
    model::Model,
    nn::Attached,
    report::{Reporter, Silent},
    runs::{adapter_path, replace_by_run},
    text::{display_path, quote},
};

/// The teachers of an experiment's sources. Their weights may or may not be loaded yet.
#[derive(Clone)]
pub struct Teachers {
    by_source: Vec<Teacher>,
    /// The models other than the student's, by their names in the config.
    models: IndexMap<String, Arc<Model>>,
    quantize: Quantize,
}

impl Teachers {
    /// Opens the teachers' models, without their weights. An objective with no teacher gives none.
    pub fn plan(config: &TrainConfig, student: &Model) -> Result<Self> {
        let mut by_source = config.teachers_of_sources();
        let mut models = IndexMap::new();
        for teacher in &mut by_source {
            teacher.model.take_if(|name| Some(name.as_str()) == config.base_model.as_deref());
            if let Some(name) = &teacher.model
                && !models.contains_key(name)
            {
                let model = open_model(name, student).map_err(|error| error.at_key("teacher.model"))?;
                models.insert(name.clone(), Arc::new(model));
            }
        }
        Ok(Self { by_source, models, quantize: config.quantize })
    }

    /// The student's base model, as the teacher of a single source.
    pub fn base() -> Self {
        Self { by_source: vec![Teacher::default()], models: IndexMap::new(), quantize: Quantize::None }
    }

    /// The models that take memory beside the student's.
    pub fn other_models(&self) -> impl Iterator<Item = &Arc<Model>> {
        self.models.values()
    }

    /// Whether any of them is on the student's base.
    pub fn shares_base(&self) -> bool {
        self.by_source.iter().any(|teacher| teacher.model.is_none())
    }

    /// Reads each teacher's adapters to see that they fit its model, and gives the number of values in them all.
    pub fn check_adapters(&self, student: &Arc<Model>) -> Result<usize> {
        let mut values = 0;
        for teacher in self.distinct() {
            let adapters = read_adapters(teacher, self.model_of(teacher, student), &Device::Cpu)?;
            attach(teacher, &adapters)?;
            let parameters = adapters.values().flat_map(Adapter::parameters);
            values += parameters.map(|parameter| parameter.count()).sum::<usize>();
        }
        Ok(values)
    }

    /// Loads the other models' weights onto the student's device, unless that has been done.
    pub fn bind(&self, student: &Model, reporter: &dyn Reporter) -> Result<()> {
        let unused_seed = 0;
        for model in self.models.values() {
            model.bind(student.compute()?, self.quantize, unused_seed, reporter)?;
        }
        Ok(())
    }

    /// Each source's teacher with its adapters. Sources with the same teacher get clones of one runner.
    pub(super) fn load(&self, student: &Arc<Model>) -> Result<Vec<Runner>> {
        self.bind(student, &Silent)?;

        let mut runners: Vec<Runner> = Vec::new();
        for (index, teacher) in self.by_source.iter().enumerate() {
            if let Some(earlier) = self.by_source[..index].iter().position(|earlier| earlier == teacher) {
                runners.push(runners[earlier].clone());
                continue;
            }
            let model = self.model_of(teacher, student);
            let adapters = read_adapters(teacher, model, &student.compute()?.device)?;
            runners.push(Runner { model: model.clone(), attached: attach(teacher, &adapters)?, compute: None });
        }
        Ok(runners)
    }

    fn distinct(&self) -> Vec<&Teacher> {
        let mut distinct = Vec::new();
        for teacher in &self.by_source {
            if !distinct.contains(&teacher) {
                distinct.push(teacher);
            }
        }
        distinct
    }

    fn model_of<'a>(&'a self, teacher: &Teacher, student: &'a Arc<Model>) -> &'a Arc<Model> {
        teacher.model.as_ref().map_or(student, |name| &self.models[name])
    }
}

/// Opens another model, and refuses it unless each of the student's tokens has the same id there.
fn open_model(name: &str, student: &Model) -> Result<Model> {
    let model = Model::named(name)?;
    model.ensure_runs()?;

    let tokens = student.tokenizer.inner.get_vocab(true).into_iter();
    let different = tokens.filter(|(token, id)| model.tokenizer.inner.token_to_id(token) != Some(*id));
    if let Some((token, id)) = different.min_by_key(|(_, id)| *id) {
        let error = input_error!(
            "the teacher {} has other tokens than the student: {} is not its token {id}",
            display_path(name.as_ref()),
            quote(&token)
        );
        return Err(error.note("A larger model of the student's own family usually has the same ones."));
    }
    Ok(model)
}

fn mix_of(teacher: &Teacher) -> Mix {
    Mix { adapters: teacher.adapters.clone(), ..Mix::default() }
}

fn read_adapters(teacher: &Teacher, model: &Model, device: &Device) -> Result<IndexMap<String, Adapter>> {
    let mut adapters = IndexMap::new();
    for (name, entry) in &teacher.adapters {
        let adapter = read_adapter(&entry.path, model, device);
        adapters.insert(
            name.clone(),
            adapter.map_err(|error| error.within(format_args!("the teacher's {}", quote(name))))?,
        );
    }
    Ok(adapters)
}

fn read_adapter(path: &str, model: &Model, device: &Device) -> Result<Adapter> {
    let mut path = path.to_owned();
    replace_by_run(&mut path, &Silent)?;
    let place = adapter_path(&path)?;
    if model.read_modules(place.as_ref())?.is_some() {
        bail!("it has new modules, and only the model in training can have those");
    }
    AdapterFiles::find(&place, &Silent)?.load(&model.base_modules, device, Purpose::Inference)
}

/// The adapters at the teacher's scales.
fn attach(teacher: &Teacher, adapters: &IndexMap<String, Adapter>) -> Result<Arc<Attached>> {
    let registry = Registry::new(adapters.iter().map(|(name, adapter)| (name.as_str(), adapter)));
    let scales = Scales::of(&registry, &mix_of(teacher)).map_err(|error| input_error!("the teacher: {error}"))?;
    let dropout = 0.0;
    Ok(scales.attached(dropout))
}
