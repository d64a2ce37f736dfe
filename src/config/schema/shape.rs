//! Reads a value that may be written as a text, a mapping or a list. An untagged enum would do so too, but would hide which
//! key inside the value is wrong.

use std::fmt;

use serde::{
    Deserialize,
    de::{
        self, IntoDeserializer, MapAccess, SeqAccess, Unexpected, Visitor,
        value::{MapAccessDeserializer, SeqAccessDeserializer},
    },
};

/// How a `T` is made from each shape. A shape that has no function is an error.
pub(super) struct Shapes<T, Text, Mapping, List> {
    /// What the value must be, for that error.
    pub expecting: &'static str,
    pub text: fn(Text) -> T,
    pub mapping: fn(Mapping) -> T,
    pub list: Option<fn(List) -> T>,
}

impl<T, Text, Mapping> Shapes<T, Text, Mapping, ()> {
    pub fn text_or_mapping(expecting: &'static str, text: fn(Text) -> T, mapping: fn(Mapping) -> T) -> Self {
        Self { expecting, text, mapping, list: None }
    }
}

impl<'de, T, Text: Deserialize<'de>, Mapping: Deserialize<'de>, List: Deserialize<'de>> Visitor<'de>
    for Shapes<T, Text, Mapping, List>
{
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.expecting)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        Text::deserialize(text.into_deserializer()).map(self.text)
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<T, A::Error> {
        Mapping::deserialize(MapAccessDeserializer::new(map)).map(self.mapping)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<T, A::Error> {
        let Some(list) = self.list else {
            return Err(de::Error::invalid_type(Unexpected::Seq, &self));
        };
        List::deserialize(SeqAccessDeserializer::new(items)).map(list)
    }
}
