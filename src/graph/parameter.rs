//! A named tensor that has a shape from the start and gets its values later.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, AtomicU64, Ordering},
};

use candle_core::{DType, Device, Tensor, Var};

use crate::{
    error::{Result, bad},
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
pub struct Parameter(Arc<Shared>);

struct Shared {
    name: String,
    shape: Vec<usize>,
    init: Init,
    frozen: AtomicBool,
    value: OnceLock<Value>,
    /// Counts updates, so that what is derived from the value can be cached.
    version: AtomicU64,
}

enum Value {
    Held(Matrix),
    /// Read again at every use, so that a model can run in the memory of one tensor.
    OnDemand(Box<dyn Fn() -> Result<Matrix> + Send + Sync>),
}

impl Parameter {
    /// A trained parameter. It has no values until [`Graph::initialize`](super::Graph::initialize).
    pub fn new(name: impl Into<String>, shape: &[usize], init: Init) -> Self {
        let (name, shape) = (name.into(), shape.to_vec());
        Self(Arc::new(Shared { name, shape, init, frozen: false.into(), value: OnceLock::new(), version: 0.into() }))
    }

    /// A parameter with the given values, in f32.
    pub(crate) fn holding(name: impl Into<String>, values: &Tensor, trained: bool) -> Result<Self> {
        let parameter = Self::new(name, values.dims(), Init::Constant(0.0));
        parameter.0.frozen.store(!trained, Ordering::Relaxed);
        parameter.bind(Matrix::Dense(values.to_dtype(DType::F32)?.contiguous()?))?;
        Ok(parameter)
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
        match self.matrix()? {
            Matrix::Dense(tensor) => Ok(tensor),
            blocks => Ok(blocks.widen(DType::F32)?),
        }
    }

    pub(crate) fn count(&self) -> usize {
        self.shape().iter().fold(1, |count, size| count.saturating_mul(*size))
    }

    pub(crate) fn matrix(&self) -> Result<Matrix> {
        match self.0.value.get() {
            Some(Value::Held(matrix)) => Ok(matrix.clone()),
            Some(Value::OnDemand(read)) => read(),
            None => Err(bad!("{} has no values yet: initialize the graph first", quote(self.name()))),
        }
    }

    pub(crate) fn bind_on_demand(&self, read: impl Fn() -> Result<Matrix> + Send + Sync + 'static) {
        self.0.value.get_or_init(|| Value::OnDemand(Box::new(read)));
    }

    pub(crate) fn is_bound(&self) -> bool {
        self.0.value.get().is_some()
    }

    /// The same for clones, and different for all others that are alive.
    pub(crate) fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// Its values are to come from a file and stay as they are.
    pub(crate) fn freeze(&self) {
        self.0.frozen.store(true, Ordering::Relaxed);
    }

    /// Gives it its values, unless it has some.
    pub(crate) fn bind(&self, value: Matrix) -> Result<()> {
        let value = match value {
            Matrix::Dense(tensor) if self.is_trained() => {
                Matrix::Dense(Var::from_tensor(&tensor.to_dtype(DType::F32)?)?.into_inner())
            }
            frozen => frozen,
        };
        self.0.value.get_or_init(|| Value::Held(value));
        Ok(())
    }

    /// Draws its values, unless it has some.
    pub(crate) fn draw(&self, key: Key, device: &Device) -> Result<()> {
        if self.is_bound() { Ok(()) } else { self.bind(Matrix::Dense(self.initial(key, device)?)) }
    }

    /// Its first values for a key.
    pub(crate) fn initial(&self, key: Key, device: &Device) -> Result<Tensor> {
        let mut draws = key.named(self.name()).draws();
        let values = (0..self.count()).map(|_| match self.0.init {
            Init::Constant(value) => value,
            Init::Uniform(bound) => draws.within(bound),
            Init::Normal(deviation) => deviation * draws.normal(),
        });
        Ok(Tensor::from_vec(values.collect(), self.shape(), device)?)
    }

    /// Overwrites a trained parameter's values.
    pub(crate) fn set(&self, values: &Tensor) -> Result<()> {
        self.0.version.fetch_add(1, Ordering::Relaxed);
        Ok(Var::from_tensor(&self.tensor()?)?.set(&values.reshape(self.shape())?)?)
    }

    pub(crate) fn version(&self) -> u64 {
        self.0.version.load(Ordering::Relaxed)
    }
}
