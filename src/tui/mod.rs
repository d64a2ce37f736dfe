use crate::{
    config::{Experiment, Mix},
    error::Result,
};
pub struct Theme;
impl Theme {
    pub fn load(_: &str) -> Result<Self> {
        Ok(Self)
    }
}
pub struct Opening {
    pub experiment: Experiment,
    pub mix: Mix,
    pub insists: bool,
    pub run: Option<std::path::PathBuf>,
    pub theme: Theme,
    pub offline: Option<fn() -> Result<(Experiment, Mix)>>,
}
pub struct Parting {
    pub words: Option<String>,
    pub signal: Option<i32>,
}
pub fn run(_: Opening) -> Result<Parting> {
    Err(crate::Error::cancelled())
}
