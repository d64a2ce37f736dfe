//! Puts a model's weights on its device.

use super::commits::{is_part_of_model, mark_downloaded};
use crate::{
    config::Experiment,
    error::Result,
    model::{Model, device::Placement, kernel_check},
    report::Reporter,
};

/// Opens the device and reads the weights, unless that has been done, and reports any kernel that is faulty there.
pub fn load_weights(
    model: &Model,
    experiment: &Experiment,
    placement: &Placement,
    reporter: &dyn Reporter,
) -> Result<()> {
    model.bind_for(&experiment.train, placement, reporter)?;
    mark_downloaded(experiment, is_part_of_model);
    kernel_check::report_faults(model.compute()?, reporter);
    Ok(())
}
