//! What each of llama.cpp's architectures expects of a model's tensors.

/// One of llama.cpp's architectures, with what the tensors of one model need to know.
pub struct Architecture {
    pub name: &'static str,
    pub layers: usize,
    pub vocabulary: usize,
    /// A factor on the norm of q, which makes up for an attention scale that llama.cpp cannot be told.
    pub query_factor: f64,
    pub constants: Vec<Constant>,
    /// The largest context with which llama.cpp computes what the model does, if that is below the model's own.
    pub context_limit: Option<usize>,
}

/// A tensor that is no parameter of the model.
pub struct Constant {
    /// Its name without `.weight`.
    pub stem: &'static str,
    pub values: Vec<f32>,
}

impl Architecture {
    /// Whether it is any of these architectures.
    pub fn is(&self, names: &[&str]) -> bool {
        names.contains(&self.name)
    }

    pub fn is_granite(&self) -> bool {
        self.is(&["granite", "granitemoe", "granitehybrid"])
    }

    /// Whether it cannot use the embedding as its output head.
    pub fn needs_own_head(&self) -> bool {
        self.is(&["olmo2", "gpt-oss"])
    }

    /// Whether the model's norms multiply by 1 + w, where llama.cpp's multiply by w.
    pub fn norms_add_one(&self) -> bool {
        self.is(&["gemma3", "qwen35", "qwen35moe"])
    }

    /// Whether `post_attention_layernorm` keeps its name, and does not become the MLP's norm.
    pub fn names_post_attention_norm(&self) -> bool {
        self.is(&["gemma3", "gemma4", "olmo2", "qwen35", "qwen35moe", "gpt-oss"])
    }

    /// Whether it adds the bias that has this name in the file.
    pub fn takes_bias(&self, tensor: &str) -> bool {
        if self.is_granite() {
            // Of a Mamba2 layer's linear layers and convolution, only the convolution has a bias there.
            return !tensor.contains(".ssm_") || tensor.contains(".ssm_conv1d");
        }
        self.is(&["llama", "mistral3", "qwen2", "gpt2", "gpt-oss"])
    }
}
