//! [`Parameter`], a named tensor that has a shape from the start and gets its values later.
//!
//! A graph can therefore be built, checked and printed before any weight is loaded. The values are then initialised,
//! bound from a file, or replaced by a view of the optimiser's flat buffer.

use std::sync::{
    Arc, Mutex, MutexGuard, PoisonError,
    atomic::{AtomicBool, AtomicU64, Ordering},
};

use candle_core::{DType, Device, Tensor, Var};

use crate::{
    error::{Result, input_error},
    ops::Matrix,
    random::Key,
    text::quote,
};

/// How a new parameter's values are drawn.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// All the same.
    Constant(f32),
    /// Uniform within ± this bound.
    Uniform(f32),
    /// Normal around 0, with this standard deviation.
    Normal(f32),
}

/// A module's weight. Clones share it, which is how weights are tied.
#[derive(Clone)]
pub struct Parameter(Arc<ParameterData>);

/// What the clones of a parameter share.
struct ParameterData {
    name: String,
    shape: Vec<usize>,
    init: Init,
    frozen: AtomicBool,
    value: Mutex<Option<Value>>,
    /// Counts updates, so that what is derived from the value can be cached.
    version: AtomicU64,
}

/// Where a parameter's values are.
#[derive(Clone)]
enum Value {
    Owned(Matrix),
    /// A part of the optimiser's buffer, which an update changes in place.
    View {
        view: Tensor,
        /// A variable with the same values, made only if plain candle code asks for one, and kept until they change.
        /// candle has no variables that are views, and its autograd would give the view a gradient as large as the
        /// buffer.
        variable: Option<Tensor>,
    },
    /// Read again at every use, so that a model can run in the memory of one tensor.
    OnDemand(Arc<dyn Fn() -> Result<Matrix> + Send + Sync>),
}

impl Parameter {
    /// A trained parameter. It has no values until [`Graph::initialize`](super::Graph::initialize).
    pub fn new(name: impl Into<String>, shape: &[usize], init: Init) -> Self {
        Self(Arc::new(ParameterData {
            name: name.into(),
            shape: shape.to_vec(),
            init,
            frozen: false.into(),
            value: Mutex::default(),
            version: 0.into(),
        }))
    }

    /// A trained parameter with the given values, in f32.
    /// Its [`Init`] is only a placeholder.
    pub(crate) fn trained_holding(name: impl Into<String>, values: &Tensor) -> Result<Self> {
        let parameter = Self::new(name, values.dims(), Init::Constant(0.0));
        parameter.bind_as_f32(values)?;
        Ok(parameter)
    }

    /// A frozen parameter with the given values, in f32.
    pub(crate) fn frozen_holding(name: impl Into<String>, values: &Tensor) -> Result<Self> {
        let parameter = Self::new(name, values.dims(), Init::Constant(0.0));
        parameter.freeze();
        parameter.bind_as_f32(values)?;
        Ok(parameter)
    }

    fn bind_as_f32(&self, values: &Tensor) -> Result<()> {
        let values = values.to_dtype(DType::F32)?.contiguous()?;
        self.bind(Matrix::Dense(values))
    }

    /// Its name, such as `model.norm.weight`.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Its dimensions.
    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    /// Whether it takes gradients. A pretrained model's parameters do not.
    pub fn is_trained(&self) -> bool {
        !self.0.frozen.load(Ordering::Relaxed)
    }

    /// Its values: a candle variable if it is trained.
    pub fn tensor(&self) -> Result<Tensor> {
        if let Some(Value::View { view, variable }) = &mut *self.lock_value() {
            if let Some(copy) = variable {
                return Ok(copy.clone());
            }
            let copy = Var::from_tensor(&view.detach())?.into_inner();
            *variable = Some(copy.clone());
            return Ok(copy);
        }
        self.operand()
    }

    /// Its values, with no copy, as an input of one of the tape's operations. Plain candle code takes [`Self::tensor`].
    pub(crate) fn operand(&self) -> Result<Tensor> {
        match self.matrix()? {
            Matrix::Dense(tensor) => Ok(tensor),
            blocks => Ok(blocks.to_dtype(DType::F32)?),
        }
    }

    /// Its values, with no copy and no gradient. An update of a trained parameter changes them in place.
    pub(crate) fn values(&self) -> Result<Tensor> {
        Ok(self.operand()?.detach())
    }

    fn lock_value(&self) -> MutexGuard<'_, Option<Value>> {
        self.0.value.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The number of elements.
    pub(crate) fn count(&self) -> usize {
        self.shape().iter().fold(1, |count, size| count.saturating_mul(*size))
    }

    /// Its values as they are stored, as the weight of one of the tape's operations.
    pub(crate) fn matrix(&self) -> Result<Matrix> {
        // A clone, so that the lock is not held while a file is read.
        let value = self.lock_value().clone();
        match value {
            Some(Value::Owned(matrix)) => Ok(matrix),
            Some(Value::View { view, .. }) => Ok(Matrix::Dense(view)),
            Some(Value::OnDemand(read)) => read(),
            None => Err(input_error!("{} has no values yet: initialize the graph first", quote(self.name()))),
        }
    }

    /// Makes every use call `read` for the values, unless it has values already.
    pub(crate) fn bind_on_demand(&self, read: impl Fn() -> Result<Matrix> + Send + Sync + 'static) {
        let mut value = self.lock_value();
        if value.is_none() {
            *value = Some(Value::OnDemand(Arc::new(read)));
        }
    }

    /// Whether it has values.
    pub(crate) fn is_bound(&self) -> bool {
        self.lock_value().is_some()
    }

    /// An id that clones share and no other living parameter has, by which tied weights are recognised.
    pub(crate) fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// Marks it as not trained. Call this before binding its values.
    pub(crate) fn freeze(&self) {
        self.0.frozen.store(true, Ordering::Relaxed);
    }

    /// Sets its values, unless it has some. A trained parameter's become an f32 variable.
    pub(crate) fn bind(&self, matrix: Matrix) -> Result<()> {
        let matrix = match matrix {
            Matrix::Dense(tensor) if self.is_trained() => {
                let variable = Var::from_tensor(&tensor.to_dtype(DType::F32)?)?;
                Matrix::Dense(variable.into_inner())
            }
            unchanged => unchanged,
        };

        let mut value = self.lock_value();
        if value.is_none() {
            *value = Some(Value::Owned(matrix));
        }
        Ok(())
    }

    /// Initialises its values by its [`Init`], unless it has some.
    pub(crate) fn draw(&self, key: Key, device: &Device) -> Result<()> {
        if self.is_bound() {
            return Ok(());
        }
        let values = self.initial(key, device)?;
        self.bind(Matrix::Dense(values))
    }

    /// The initial values that its [`Init`] gives for `key` and its name. They are not stored.
    pub(crate) fn initial(&self, key: Key, device: &Device) -> Result<Tensor> {
        let count = self.count();
        let mut draws = key.named(self.name()).draws();
        let values = match self.0.init {
            Init::Constant(value) => vec![value; count],
            Init::Uniform(bound) => (0..count).map(|_| draws.within(bound)).collect(),
            Init::Normal(deviation) => (0..count).map(|_| deviation * draws.normal()).collect(),
        };
        Ok(Tensor::from_vec(values, self.shape(), device)?)
    }

    /// Overwrites a trained parameter's values.
    pub(crate) fn set(&self, values: &Tensor) -> Result<()> {
        self.mark_changed();

        let destination = self.values()?;
        let source = values.reshape(self.shape())?.contiguous()?;
        destination.slice_set(&source, 0, 0)?;
        Ok(())
    }

    /// Gives up its own storage for a `view` of the optimiser's buffer, which holds the same values.
    pub(crate) fn become_view(&self, view: Tensor) {
        *self.lock_value() = Some(Value::View { view, variable: None });
    }

    /// The variable that [`Self::tensor`] has made of a view, if it has made one since the last change.
    pub(crate) fn variable_copy(&self) -> Option<Tensor> {
        match &*self.lock_value() {
            Some(Value::View { variable, .. }) => variable.clone(),
            _ => None,
        }
    }

    /// Notes that its values have been changed in place.
    pub(crate) fn mark_changed(&self) {
        self.0.version.fetch_add(1, Ordering::Relaxed);
        if let Some(Value::View { variable, .. }) = &mut *self.lock_value() {
            *variable = None;
        }
    }

    /// A number that grows whenever its values change.
    pub(crate) fn version(&self) -> u64 {
        self.0.version.load(Ordering::Relaxed)
    }
}
