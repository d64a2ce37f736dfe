//! The new modules of a graph.yaml, meaning those that do not come from the base model. They are trained in full, and
//! saved beside the adapter.

use std::path::Path;

use candle_core::{DType, Tensor};

use super::Model;
use crate::{
    error::{Result, bail},
    files::TensorFile,
    graph::Parameter,
    random::Key,
    text::display_path,
};

/// The file that holds the new modules' parameters, in a checkpoint or an adapter's folder.
pub const MODULES: &str = "modules.safetensors";

impl Model {
    /// The parameters of the new modules.
    pub(crate) fn new_parameters(&self) -> Vec<Parameter> {
        self.graph.parameters().into_iter().filter(Parameter::is_trained).collect()
    }

    /// Reads the new modules' values from `folder` onto the CPU, if it has any. The model's weights need not be loaded.
    pub(crate) fn read_modules(&self, folder: &Path) -> Result<Option<Vec<Tensor>>> {
        let path = folder.join(MODULES);
        if !path.exists() {
            return Ok(None);
        }

        let file = TensorFile::open(&path)?;
        if self.graph_source.is_none() {
            bail!("{} was trained with a graph.yaml: give its experiment as CONFIG", display_path(folder));
        }

        let parameters = self.new_parameters();
        let has_same_count = file.names().len() == parameters.len();
        let matches_graph = has_same_count && parameters.iter().all(|parameter| has_tensor_for(&file, parameter));
        if !matches_graph {
            bail!(
                "{} does not match the names or sizes of graph.yaml's new modules: use the graph.yaml in its run's config/",
                display_path(&path)
            );
        }

        let values = parameters.iter().map(|parameter| file.read(parameter.name())).collect::<Result<_>>()?;
        Ok(Some(values))
    }

    /// Sets the new modules to what [`Self::read_modules`] returned, or with `None` back to their initial values.
    pub(crate) fn set_modules(&self, values: Option<&[Tensor]>) -> Result<()> {
        let bound = self.bound()?;
        let Some(values) = values else { return self.draw_modules(bound.seed) };

        self.count_weights_change();
        for (parameter, stored) in self.new_parameters().iter().zip(values) {
            let on_device = stored.to_dtype(DType::F32)?.to_device(&bound.compute.device)?;
            parameter.set(&on_device)?;
        }
        Ok(())
    }

    /// Initialises the new modules from `seed`.
    pub(crate) fn draw_modules(&self, seed: u64) -> Result<()> {
        let device = &self.compute()?.device;

        self.count_weights_change();
        for parameter in self.new_parameters() {
            let values = parameter.initial(Key(seed), device)?;
            parameter.set(&values)?;
        }
        Ok(())
    }
}

/// Whether a file has a tensor with a parameter's name and shape.
fn has_tensor_for(file: &TensorFile, parameter: &Parameter) -> bool {
    file.entry(parameter.name()).is_ok_and(|entry| entry.shape == parameter.shape())
}
