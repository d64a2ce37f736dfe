//! The means by which `keys.rs` declares config keys: the [`Key`] record, its properties, and the [`config_struct`]
//! macro, which turns one declaration into both a struct field and a row of the key table.

use std::path::{Path, PathBuf};

use super::effect::{Aspect, Needs};

/// The config files whose keys have defaults. No key is in two of them, so a key alone names a setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum File {
    Train,
    Data,
    Inject,
}

impl File {
    pub const ALL: [Self; 3] = [Self::Train, Self::Data, Self::Inject];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Train => "train.yaml",
            Self::Data => "data.yaml",
            Self::Inject => "inject.yaml",
        }
    }
}

/// When an edit of a key takes effect.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Timing {
    /// A running job applies it from its next step.
    Live,
    /// It applies immediately, because the key plays no part in training.
    AtOnce,
    /// Only a new run uses it.
    #[default]
    NewRun,
}

/// One row of the key table.
pub struct Key {
    /// The dotted name, such as `lora.r`.
    pub name: String,
    pub file: File,
    /// The default value, as YAML text.
    pub default: &'static str,
    /// The description that the manual, the schema and the workbench show.
    pub description: &'static str,
    /// The title of the section of `configs/defaults.yaml` that begins with this key, if one does.
    pub section: Option<&'static str>,
    pub properties: Properties,
}

/// The properties that a declaration may list after its default. A flag is set by its name, and any other field by
/// `name(value)`.
///
/// A number is the key's position in a list that is printed. Keys with equal positions keep the order of the table.
#[derive(Default)]
pub struct Properties {
    /// When an edit takes effect.
    pub timing: Timing,
    /// `resume --set` accepts it although it is not live, because it changes only how or where a step is computed.
    pub resumable: Option<u8>,
    /// The model card lists it.
    pub model_card: Option<u8>,
    /// The train.yaml that `loradeck init` writes shows it at its default.
    pub starter: Option<u8>,
    /// The tokenised rows depend on it.
    pub changes_tokens: bool,
    /// Besides the tokens, it changes what is computed from them.
    pub changes_loss: bool,
    /// The base model's weights in memory depend on it.
    pub changes_weights: bool,
    /// Runs that differ in it may differ in these, and so have figures that cannot be compared.
    pub sways: Vec<Aspect>,
    /// Without this it has no effect, and a grid over it is refused.
    pub needs: Needs,
    /// It sets the total number of steps.
    pub sets_run_length: bool,
    /// Its value is text that `--set` does not parse as YAML. That is also true of `path` and `path_or_hub_id`.
    pub free_text: bool,
    /// Its value may be a path, which is made absolute when the experiment is loaded.
    pub path: bool,
    /// Its value is a path, which is made absolute, or the id of a repository on the model hub, which is left as it is.
    pub path_or_hub_id: bool,
    /// Its value is a mapping that may hold several of those.
    pub model_paths: bool,
    /// Its value is a path, the id of a data set on the hub, or a list of items that each hold one of those.
    pub data_paths: bool,
    /// Its value is a mapping, and each entry holds a path that is made absolute.
    #[expect(dead_code, reason = "only the macro looks at it")]
    pub named_paths: bool,
    /// Its value is a list, and each item may hold a path that is made absolute.
    #[expect(dead_code, reason = "only the macro looks at it")]
    pub listed_paths: bool,
}

/// The type of a config value that may hold a path.
pub trait HoldsPath {
    /// Replaces the path, if there is one, by what `change` returns for it.
    fn map_path(&mut self, change: &dyn Fn(&Path) -> PathBuf);
}

impl HoldsPath for PathBuf {
    fn map_path(&mut self, change: &dyn Fn(&Path) -> PathBuf) {
        *self = change(self);
    }
}

impl HoldsPath for String {
    fn map_path(&mut self, change: &dyn Fn(&Path) -> PathBuf) {
        *self = change(self.as_ref()).to_string_lossy().into();
    }
}

impl<T: HoldsPath> HoldsPath for Option<T> {
    fn map_path(&mut self, change: &dyn Fn(&Path) -> PathBuf) {
        if let Some(value) = self {
            value.map_path(change);
        }
    }
}

/// A struct that [`config_struct`] declared.
pub trait ConfigStruct {
    /// The table rows of its fields, in order. `prefix` is empty, or the struct's own key followed by a dot.
    fn keys(file: File, prefix: &str) -> Vec<Key>;

    /// Replaces the value of each `path` and `path_or_hub_id` key by what `change` returns for that key and value.
    fn map_paths(&mut self, prefix: &str, change: &dyn Fn(&str, &Path) -> PathBuf);
}

/// Declares a config struct and implements [`ConfigStruct`] for it. The top of `keys.rs` describes the syntax.
///
/// A field's doc comment goes to the table and not to the field, because `JsonSchema` would copy it into the schema
/// with its line breaks.
macro_rules! config_struct {
    (pub struct $name:ident {$(
        $(#[section = $section:literal])?
        $(#[doc = $doc:literal])*
        $(#[serde $serde:tt])?
        $(#[schemars $schemars:tt])?
        $field:ident: $type:ty $(= $default:literal)? $(, $property:ident $(($value:expr))?)*;
    )*}) => {
        #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub struct $name {$(
            $(#[serde $serde])?
            $(#[schemars $schemars])?
            pub $field: $type,
        )*}

        impl ConfigStruct for $name {
            fn keys(file: File, prefix: &str) -> Vec<Key> {
                let mut keys = Vec::new();
                $(
                    let name = format!("{prefix}{}", stringify!($field));
                    let first_of_field = keys.len();
                    keys.extend(config_struct!(@rows file, name, $type, [$($default)?], concat!($($doc),*), Properties {
                        $($property: config_struct!(@value $($value)?),)*
                        ..Properties::default()
                    }));
                    keys[first_of_field].section = config_struct!(@section $($section)?);
                )*
                keys
            }

            #[allow(unused_variables, reason = "a struct may have no paths")]
            fn map_paths(&mut self, prefix: &str, change: &dyn Fn(&str, &Path) -> PathBuf) {$(
                let name = format!("{prefix}{}", stringify!($field));
                config_struct!(@nested_paths [$($default)?], self.$field, name, change);
                $(config_struct!(@path $property, self.$field, name, change);)*
            )*}
        }
    };

    // A field with a default is one key. A field without one is a nested struct, which has keys of its own.
    (@rows $file:ident, $name:ident, $type:ty, [$default:literal], $doc:expr, $properties:expr) => {
        [Key {
            name: $name,
            file: $file,
            default: $default,
            description: $doc.trim_start(),
            section: None,
            properties: $properties,
        }]
    };
    (@rows $file:ident, $name:ident, $type:ty, [], $doc:expr, $properties:expr) => {
        <$type>::keys($file, &format!("{}.", $name))
    };

    (@section) => { None };
    (@section $title:literal) => { Some($title) };

    (@value) => { true };
    (@value $value:expr) => { $value.into() };

    (@nested_paths [], $field:expr, $name:ident, $change:ident) => { $field.map_paths(&format!("{}.", $name), $change) };
    (@nested_paths [$default:literal], $($unused:tt)*) => {};

    (@path path, $field:expr, $name:ident, $change:ident) => { $field.map_path(&|path| $change(&$name, path)) };
    (@path path_or_hub_id, $($arguments:tt)*) => { config_struct!(@path path, $($arguments)*) };
    (@path model_paths, $($arguments:tt)*) => { config_struct!(@path path, $($arguments)*) };
    (@path data_paths, $($arguments:tt)*) => { config_struct!(@path path, $($arguments)*) };
    (@path named_paths, $field:expr, $name:ident, $change:ident) => {
        for (entry, value) in &mut $field {
            value.map_path(&|path| $change(&format!("{}.{entry}", $name), path));
        }
    };
    (@path listed_paths, $field:expr, $name:ident, $change:ident) => {
        for item in &mut $field {
            item.map_path(&|path| $change(&$name, path));
        }
    };
    (@path $other_property:ident, $($unused:tt)*) => {};
}

pub(super) use config_struct;
